//! OpenGL's buffers and textures, and the scope of a mapping.

use super::*;

#[test]
fn a_mapping_covers_uses_on_other_streams_and_does_not_block() {
    emulated(|gpu| {
        let (memory, gl) = (Memory::new(0, 10), GlContext::new(0));
        let (mut buffer, held) = (gl_buffer(&gpu.ctx, &gl, &memory)?, hold(gpu.b.as_raw()));
        for (mapper, user) in [(&gpu.a, &gpu.b), (&gpu.b, &gpu.a), (&gpu.a, &gpu.a)] {
            assert_eq!(
                buffer.map(mapper, |words| gpu.bump(user, &words, 1).map(|()| words.len()))?,
                2
            );
        }
        assert!(!gpu.a.is_done()?);
        drop((held, buffer));
        assert_eq!(memory.read(), [3, 0, 0, 0, 3, 0, 0, 0, 0, 0]);
        Ok(())
    });
}

#[test]
fn a_texture_is_an_array_of_its_own_type() {
    emulated(|gpu| {
        let (memory, gl) = (Memory::new(0, 24), GlContext::new(0));
        let source = gpu.a.upload(&[1u32, 2, 3, 4, 5, 6])?;
        gl_texture::<u32>(&gpu.ctx, &gl, &memory)?.map(&gpu.a, |array| {
            assert_eq!(array.shape(), [3, 2]);
            gpu.b.copy_to_array(&source, array)
        })?;
        assert_eq!(words(&memory), [1, 2, 3, 4, 5, 6]);
        let mut floats = gl_texture::<f32>(&gpu.ctx, &gl, &memory)?;
        for _ in 0..2 {
            fails(
                floats.map(&gpu.a, |_| Ok(())),
                ErrorKind::InvalidInput,
                &["UNSIGNED_INT32", "f32"],
            );
        }
        // SAFETY: it is refused.
        fails(
            unsafe { gpu.ctx.register_gl_texture::<u8>(1, 0x8513) },
            ErrorKind::InvalidInput,
            &["0x8513"],
        );
        Ok(())
    });
}

#[test]
fn whatever_outlives_a_mapping_is_refused() {
    emulated(|gpu| {
        let (memory, gl, mut out) = (Memory::new(0, 8), GlContext::new(0), gpu.a.zeros::<u32>(2)?);
        let mut exec = gl_buffer(&gpu.ctx, &gl, &memory)?.map(&gpu.a, |words| {
            let mut exec = gpu.a.capture(|| gpu.bump(&gpu.a, &words, 1))?.instantiate()?;
            (0..4).try_for_each(|_| replay(&mut exec, &gpu.b)).map(|()| exec)
        })?;
        assert_eq!(words(&memory), [4, 4]);
        fails(replay(&mut exec, &gpu.b), ErrorKind::Busy, &["unmapped"]);

        let mut array =
            import(&gpu.ctx, &Memory::new(0, 8))?.map_array(0, &[1, 2], &ImageOptions::new())?;
        gl_texture::<u32>(&gpu.ctx, &gl, &memory)?.map(&gpu.a, |mapped| {
            std::mem::swap(mapped, &mut array);
            Result::<_>::Ok(())
        })?;
        fails(gpu.a.copy_from_array(&array, &mut out), ErrorKind::Busy, &["unmapped"]);
        fails(
            gpu.a.capture(|| gpu.a.copy_from_array(&array, &mut out)),
            ErrorKind::Busy,
            &["unmapped"],
        );
        fails(array.create_surface(), ErrorKind::Busy, &["unmapped"]);
        Ok(())
    });
}

#[test]
fn an_error_a_panic_or_an_unfinished_capture_leaves_the_object_usable() {
    emulated(|gpu| {
        let (memory, gl) = (Memory::new(0, 4), GlContext::new(0));
        let mut buffer = gl_buffer(&gpu.ctx, &gl, &memory)?;
        fails(
            buffer.map(&gpu.a, |mut words| gpu.a.upload_into(&[1, 2], &mut words)),
            ErrorKind::InvalidInput,
            &[],
        );
        let panics =
            || buffer.map(&gpu.a, |_| -> Result<()> { std::panic::resume_unwind(Box::new(())) });
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(panics)).is_err());
        let mut capture = None;
        let begin = |_: DeviceViewMut<'_, u32>| {
            gpu.a.begin_capture(&CaptureOptions::new()).map(|begun| capture = Some(begun))
        };
        fails(buffer.map(&gpu.a, begin), ErrorKind::RefusedInCapture, &["OpenGL"]);
        fails(buffer.map(&gpu.a, |_| Ok(())), ErrorKind::RefusedInCapture, &["OpenGL"]);
        capture.unwrap().finish()?;
        buffer.map(&gpu.a, |words| gpu.bump(&gpu.a, &words, 1))?;
        gpu.a.capture(|| {
            drop(buffer);
            Result::<_>::Ok(())
        })?;
        assert_eq!(words(&memory), [1]);
        Ok(())
    });
}

#[test]
fn with_no_opengl_context_or_no_such_name_the_error_says_so() {
    emulated(|gpu| {
        // SAFETY: it is refused.
        let register = || unsafe { gpu.ctx.register_gl_buffer::<u8>(9) };
        fails(register(), ErrorKind::InvalidInput, &["no OpenGL context"]);
        let _gl = GlContext::new(0);
        fails(register(), ErrorKind::InvalidInput, &["buffer 9"]);
        Ok(())
    });
}

#[test]
fn what_was_registered_through_sys_can_be_adopted() {
    emulated(|gpu| {
        let (memory, gl, mut raw) = (Memory::new(0, 4), GlContext::new(0), std::ptr::null_mut());
        let _current = gpu.ctx.enter()?;
        raw!(cuGraphicsGLRegisterBuffer(&mut raw, gl.create_buffer(&memory), 0));
        // SAFETY: the resource is new.
        let mut buffer = unsafe { GlBuffer::<u32>::from_raw(&gpu.ctx, raw) };
        buffer.map(&gpu.a, |words| gpu.bump(&gpu.a, &words, 5))?;
        drop(buffer);
        assert_eq!(words(&memory), [5]);
        Ok(())
    });
}
