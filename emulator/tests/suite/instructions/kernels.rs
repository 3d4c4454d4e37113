//! Wraps each family of forms in a kernel, and runs it.

use std::collections::BTreeSet;

use super::agreement::without_ambiguous_nans;
use super::forms::{Form, Register};
use super::values::{self, Columns, Noise, ROWS};
use crate::raw::*;

const COLUMN_BYTES: usize = 8 * ROWS;

/// For each result of a form, its value in each row.
pub type Results = Vec<Vec<u64>>;

const HEADER: &str = "
.version 8.6
.target sm_90
.address_size 64
.const .align 16 .b64 constants[2] = {0x81f27384c5a69708, 0x7ffe8d9cbbaa99f8};
.const .f32 floats[4] = {0.1, -1e-40, 0f7FA00003, 0d3FF0000010000001};
.const .f64 doubles[2] = {0.1, 0f3F800001};
.func (.param .b64 result) echo(.param .b64 argument) {
    .reg .b64 value;
    ld.param.b64 value, [argument];
    st.param.b64 [result], value;
    ret;
}
";

/// Each thread has 16 bytes of its own in each space, and all read the 16 bytes at `%uniform`.
const PROLOGUE: &str = "(.param .u64 in, .param .u64 out, .param .u64 scratch, .param .u32 rows) {
    .shared .align 16 .b8 shared_bytes[4096];
    .local .align 16 .b8 local_bytes[16];
    .reg .b64 %in, %out, %uniform, %global, %shared, %local, %shared_of_other_warp;
    .reg .b64 %generic_global, %generic_shared, %generic_local, %wide;
    .reg .b32 %thread, %block, %row, %half_warp, %alternate_lanes, %pair_of_warps, %word;
    mov.u32 %thread, %tid.x;
    mov.u32 %block, %ctaid.x;
    mad.lo.u32 %row, %block, 256, %thread;
    ld.param.u64 %uniform, [in];
    mad.wide.u32 %in, %row, 8, %uniform;
    ld.param.u64 %out, [out];
";

/// The rest of the prologue. A kernel gets each part only if its forms mention the word.
///
/// Each warp has 2 KiB at `%tile`, of which each lane has 32 bytes at `%own_part`, and each thread has a `%barrier`.
const SETUP: [(&str, &str); 9] = [
    (
        "%tile",
        ".shared .align 128 .b8 tiles[16384]; .reg .b64 %tile, %generic_tile, %own_part, %row_of_tile; .reg .b32 %lane;
        mov.u64 %tile, tiles; shr.u32 %word, %thread, 5; mad.wide.u32 %tile, %word, 2048, %tile;
        cvta.shared.u64 %generic_tile, %tile; and.b32 %lane, %thread, 31; mad.wide.u32 %own_part, %lane, 32, %tile;
        xor.b32 %word, %lane, 13; mad.wide.u32 %row_of_tile, %word, 32, %tile;",
    ),
    ("%policy", ".reg .b64 %policy; createpolicy.fractional.L2::evict_last.b64 %policy, 0.5;"),
    (
        "%barrier",
        ".shared .align 8 .b64 barriers[256]; .reg .b64 %barrier, %generic_barrier, %state; mov.u64 %barrier, barriers;
        mad.wide.u32 %barrier, %thread, 8, %barrier; cvta.shared.u64 %generic_barrier, %barrier;",
    ),
    (
        "global",
        "ld.param.u64 %global, [scratch]; mad.wide.u32 %global, %row, 16, %global;
        cvta.global.u64 %generic_global, %global;",
    ),
    (
        "shared",
        "mov.u64 %shared, shared_bytes; xor.b32 %word, %thread, 32;
        mad.wide.u32 %shared_of_other_warp, %word, 16, %shared;
        mad.wide.u32 %shared, %thread, 16, %shared; cvta.shared.u64 %generic_shared, %shared;",
    ),
    ("local", "mov.u64 %local, local_bytes; cvta.local.u64 %generic_local, %local;"),
    ("%half_warp", "and.b32 %word, %thread, 16; shl.b32 %half_warp, 0xffff, %word;"),
    ("%alternate_lanes", "and.b32 %word, %thread, 1; shl.b32 %alternate_lanes, 0x55555555, %word;"),
    ("%pair_of_warps", "shr.u32 %word, %thread, 6; add.u32 %pair_of_warps, %word, 1;"),
];

fn declare(register: &Register) -> String {
    match register.bits() {
        1 => format!(".reg .pred {register};"),
        bits => format!(".reg .b{bits} {register};"),
    }
}

fn results_in(family: &[Form]) -> usize {
    family.iter().map(|form| form.results.len()).sum()
}

fn kernel(index: usize, family: &[Form], inputs: &[Register]) -> String {
    let mut ptx = format!(".visible .entry family{index}{PROLOGUE}");
    let is_mentioned =
        |word: &str| family.iter().any(|form| form.code.contains(word.trim_start_matches('%')));
    ptx.extend(SETUP.iter().filter(|(word, _)| is_mentioned(word)).map(|(_, code)| *code));
    for input in family.iter().flat_map(|form| &form.inputs).collect::<BTreeSet<_>>() {
        let offset = 16 + COLUMN_BYTES * inputs.binary_search(input).unwrap();
        ptx += &declare(input);
        ptx += &match input.bits() {
            1 => format!("ld.global.b32 %word, [%in+{offset}]; setp.ne.b32 {input}, %word, 0;\n"),
            bits => format!("ld.global.b{bits} {input}, [%in+{offset}];\n"),
        };
    }
    // A thread's results lie side by side, because the emulator tracks scattered writes slowly.
    ptx += &format!("mad.wide.u32 %out, %row, {}, %out;\n", 8 * results_in(family));
    let mut offsets = (0..).step_by(8);
    for form in family {
        let declarations: String = form.results.iter().map(declare).collect();
        ptx += &format!("{{ {declarations} {};", form.code);
        for (result, offset) in form.results.iter().zip(&mut offsets) {
            ptx += &match result.bits() {
                1 => format!("selp.b64 %wide, 1, 0, {result};"),
                bits => format!("cvt.u64.u{bits} %wide, {result};"),
            };
            ptx += &format!("st.global.b64 [%out+{offset}], %wide;");
        }
        ptx += "}\n";
    }
    ptx + "ret;\n}\n"
}

/// The kernels of some families and their inputs, on one device.
pub struct Runner<'a> {
    gpu: &'a Gpu,
    families: &'a [Vec<Form>],
    library: CUlibrary,
    table: u64,
    pub columns: Columns,
}

impl<'a> Runner<'a> {
    pub fn new(gpu: &'a Gpu, families: &'a [Vec<Form>]) -> Self {
        let inputs = families.iter().flatten().flat_map(|form| &form.inputs);
        let inputs: Vec<_> = inputs.collect::<BTreeSet<_>>().into_iter().cloned().collect();
        let columns: Columns =
            inputs.iter().map(|input| (input.clone(), values::column(input))).collect();

        let mut words = [1, 2].map(|seed| Noise(seed).next() | 0x8000_0000_8000_8080).to_vec();
        words.extend(inputs.iter().flat_map(|input| &columns[input]));
        let table = gpu.alloc(8 * words.len());
        ok!(gpu, cuMemcpyHtoDAsync_v2(table, words.as_ptr().cast(), 8 * words.len(), gpu.a));
        ok!(gpu, cuStreamSynchronize(gpu.a));

        let mut ptx = HEADER.to_owned();
        ptx.extend(families.iter().enumerate().map(|(at, family)| kernel(at, family, &inputs)));
        Self { gpu, families, library: gpu.load(ptx.as_bytes()), table, columns }
    }

    /// The results of each form of the family. A thread that ends early leaves zeros.
    pub fn run(&self, index: usize) -> Vec<Results> {
        let (gpu, family) = (self.gpu, &self.families[index]);
        let len = ROWS * results_in(family);
        let (out, scratch) = (gpu.alloc(8 * len), gpu.alloc(16 * ROWS));
        let (name, rows) = (format!("family{index}"), ROWS as u32);
        let mut values = vec![0u64; len];
        ok!(gpu, cuMemsetD8Async(out, 0, 8 * len, gpu.a));
        let arguments = args![self.table, out, scratch, rows];
        assert_eq!(gpu.launch_from(self.library, &name, gpu.a, rows, arguments), SUCCESS);
        let status = status!(gpu, cuStreamSynchronize(gpu.a));
        assert_eq!(status, SUCCESS, "in the family of `{}`: {}", family[0].code, gpu.log());
        ok!(gpu, cuMemcpyDtoH_v2(values.as_mut_ptr().cast(), out, 8 * len));
        ok!(gpu, cuMemFree_v2(out));
        ok!(gpu, cuMemFree_v2(scratch));
        let column = |at: usize| values[at..].iter().step_by(len / ROWS).copied().collect();
        let mut columns = (0..len / ROWS).map(column);
        let results = |form: &Form| {
            let results = columns.by_ref().take(form.results.len()).collect();
            without_ambiguous_nans(form, &self.columns, results)
        };
        family.iter().map(results).collect()
    }
}

impl Drop for Runner<'_> {
    fn drop(&mut self) {
        // After a fault these fail.
        status!(self.gpu, cuMemFree_v2(self.table));
        status!(self.gpu, cuLibraryUnload(self.library));
    }
}
