//! Launches through the bindings that `cudrive bindgen` wrote, and the names and arguments that they rest on.

use cudrive::launch::null;
use half::{bf16, f16};

use self::generated::*;
use crate::support::*;

mod generated {
    include!("../../kernels/bindings.rs");
}

const IMAGE: &[u8] = include_bytes!("../../kernels/bindings.fatbin");

fn one() -> LaunchConfig {
    LaunchConfig::new(1, 1)
}

#[test]
fn structs_unions_and_enums_arrive_intact() {
    anywhere(|Gpu { ctx, a, .. }| {
        let (kernels, table, mut out) =
            (Kernels::load(ctx)?, a.upload(&[0.0f32, 3.0])?, a.zeros(12)?);
        let grid = [[0, 0], [0, 0], [0, 4]];
        let padded =
            Padded { tag: 1, value: 2.0, table: table.as_ptr(), grid, ..Padded::default() };
        let derived = Derived { base: Counted { count: 5 }, is_on: 1, ..Derived::default() };
        let either = Either { bytes: 7f32.to_le_bytes() };
        let (bits, packed) = (Bits { bytes: [8 << 3, 0, 0, 0] }, Packed { bytes: [0, 9, 0, 0, 0] });
        let last = a.upload(&[Link { value: 12, ..Link::default() }])?;
        let first = a.upload(&[Link { next: last.as_ptr(), ..Link::default() }])?;
        // SAFETY: it follows those pointers, and writes 12 doubles.
        a.with_ptrs((&table, &last), |_| unsafe {
            kernels.structs(
                a,
                one(),
                padded,
                derived,
                either,
                bits,
                packed,
                Mode::Twice,
                Sign::Negative,
                &first,
                &mut out,
            )
        })??;
        assert_eq!(
            a.download(&out)?,
            [1.0, 2.0, 3.0, 4.0, 5.0, 1.0, 7.0, 8.0, 9.0, 7.0, -1.0, 12.0]
        );
        assert_eq!([align_of::<Row>(), align_of::<Packed>(), align_of::<Either>()], [32, 1, 4]);
        Ok(())
    });
}

#[test]
fn each_kind_of_name_leads_to_its_own_kernel() {
    anywhere(|Gpu { ctx, a, .. }| {
        let kernels = Kernels::load(ctx)?;
        let (mut reals, mut wholes, mut wide) = (a.upload(&[1.0])?, a.zeros(3)?, a.zeros(1)?);
        let (rows, mut pair) =
            (a.upload(&[[6.0; 8], [7.0; 8]].map(|cells| Row { cells }))?, a.zeros(1)?);
        // SAFETY: each touches one element of its buffers, or both rows.
        unsafe {
            kernels.shapes_scale_float_2(a, one(), &mut reals)?;
            kernels.shapes_scale_float_3(a, one(), &mut reals)?;
            kernels.shapes_first_cell(a, one(), &rows, &mut pair)?;
            kernels.fill_int_ptr_int(a, one(), &mut wholes, 4)?;
            kernels.fill_double_ptr_double(a, one(), &mut wide, 0.5)?;
            kernels.r#match(a, one(), 1, 2, 3, 0, wholes.slice_mut(1..))?;
            #[rustfmt::skip]
            kernels.many(a, one(), 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2, wholes.slice_mut(2..))?;
        }
        assert_eq!((a.download(&reals)?, a.download(&pair)?), (vec![6.0], vec![[6.0, 7.0]]));
        assert_eq!((a.download(&wholes)?, a.download(&wide)?), (vec![4, 123, 201], vec![0.5]));
        Ok(())
    });
}

#[test]
fn pointers_take_halves_null_and_anything_for_void() {
    anywhere(|Gpu { ctx, a, .. }| {
        let kernels = Kernels::load(ctx)?;
        let (halves, mut half, mut brain) = (a.upload(&[f16::PI])?, a.zeros(1)?, a.zeros(1)?);
        let (bias, mut sum, mut bits) = (a.upload(&[10.0])?, a.zeros(1)?, a.zeros::<u32>(1)?);
        // SAFETY: each touches one element of the buffers that are not null.
        unsafe {
            kernels.pick_f16(a, one(), &halves, f16::ZERO, false, &mut half)?;
            kernels.pick_bf16(a, one(), null(), bf16::E, true, &mut brain)?;
            kernels.add_bias(a, one(), null(), &mut sum)?;
            for bias in [Some(&bias), None] {
                kernels.add_bias(a, one(), OrNull(bias), &mut sum)?;
            }
            kernels.load_(a, one(), &sum, &mut bits, 4)?;
        }
        assert_eq!((a.download(&half)?, a.download(&brain)?), (vec![f16::PI], vec![bf16::E]));
        assert_eq!(a.download(&bits)?, [12f32.to_bits()]);
        Ok(())
    });
}

#[test]
fn a_kernel_is_loaded_once_on_first_use() {
    emulated(|Gpu { ctx, a, .. }| {
        let (mut kernels, mut x) = (None, a.zeros(1)?);
        assert_eq!(
            calls_to("cuLibraryGetKernel", || Kernels::load(ctx).map(|all| kernels = Some(all)))?,
            0
        );
        let kernels = kernels.unwrap();
        // SAFETY: it updates one float.
        let mut launch = || unsafe { kernels.add_bias(a, one(), null(), &mut x) };
        assert_eq!(calls_to("cuLibraryGetKernel", || launch().and_then(|()| launch()))?, 1);
        assert_eq!(kernels.handles().add_bias()?.name(), "add_bias");
        assert_eq!(kernels.libraries()[0].kernel_count()?, 13);
        Ok(())
    });
}

#[test]
fn the_first_use_may_be_in_a_capture_or_a_step() {
    anywhere(|Gpu { ctx, a, .. }| {
        let (kernels, mut x, mut cache) = (Kernels::load(ctx)?, a.zeros(1)?, GraphCache::new());
        // SAFETY: each updates one float.
        unsafe {
            run_once(&a.capture(|| kernels.add_bias(a, one(), null(), &mut x))?, a)?;
            cache.run(a, || kernels.shapes_scale_float_3(a, one(), &mut x))?;
        }
        assert_eq!(a.download(&x)?, [3.0]);
        Ok(())
    });
}

#[cfg(feature = "demangle")]
#[test]
fn a_kernel_is_found_by_its_name_in_cpp() {
    anywhere(|gpu| {
        let library = gpu.ctx.load_library(IMAGE)?;
        for (wanted, mangled) in [
            ("shapes::scale<float, 2>", "_ZN6shapes5scaleIfLi2EEEvPT_"),
            (" ::shapes::scale< float,3 >", "_ZN6shapes5scaleIfLi3EEEvPT_"),
            ("shapes::scale<uint32_t, (int)2>", "_ZN6shapes5scaleIjLi2EEEvPT_"),
            ("void shapes::scale<unsigned, 2>(unsigned *)", "_ZN6shapes5scaleIjLi2EEEvPT_"),
            ("fill(double *, double)", "_Z4fillPdd"),
            (
                "shapes::first_cell(const shapes::Row *, float2 *)",
                "_ZN6shapes10first_cellEPKNS_3RowEP6float2",
            ),
        ] {
            assert_eq!(library.kernel(wanted)?.name(), mangled);
        }
        for wanted in ["scale<float, 2>", "shapes::scale<float, 20>", "shapes::scale<float>"] {
            fails(
                library.kernel(wanted),
                ErrorKind::NotFound,
                &["namespace", "(void shapes::scale<float, 2>(float*))"],
            );
        }
        Ok(())
    });
}

#[test]
fn a_name_in_cpp_that_is_not_found_gets_that_templates_instances() {
    anywhere(|gpu| {
        let library = gpu.ctx.load_library(IMAGE)?;
        let error = fails(
            library.kernel("scale<float, 3>"),
            ErrorKind::NotFound,
            &["are \"_ZN6shapes5scaleIfLi3EEEvPT_\""],
        );
        fails(library.kernel("scael<float, 3>"), ErrorKind::NotFound, &["are \"_ZN6shapes5scaleI"]);
        let message = error.to_string();
        assert_eq!(
            (message.matches("\"_Z").count(), message.matches("5scaleI").count()),
            (3, 3),
            "{message}"
        );
        assert_eq!(message.contains("feature `demangle`"), !cfg!(feature = "demangle"));
        Ok(())
    });
}

#[test]
fn a_type_that_wraps_a_buffer_goes_where_views_go() {
    struct Tensor(DeviceSlice<f32>);
    impl AsView<f32> for Tensor {
        fn as_view(&self) -> DeviceView<'_, f32> {
            self.0.slice(1..)
        }
    }
    impl AsViewMut<f32> for Tensor {}
    impl KernelArg for &mut Tensor {
        fn as_arg(&self) -> Arg<'_> {
            self.as_view().shared_mut().into()
        }
    }
    impl ArgFor<Out<f32>> for &mut Tensor {}

    anywhere(|Gpu { ctx, a, b, .. }| {
        let (mut from, mut to) = (Tensor(a.zeros(2)?), Tensor(a.zeros(2)?));
        a.fill(&mut from, 2.0)?;
        b.copy(&from, &mut to)?;
        // SAFETY: it updates one float.
        unsafe { Kernels::load(ctx)?.shapes_scale_float_3(a, one(), &mut to)? };
        assert_eq!(
            (b.download(&b.duplicate(&to)?)?, b.download(&to.0)?),
            (vec![6.0], vec![0.0, 6.0])
        );
        Ok(())
    });
}
