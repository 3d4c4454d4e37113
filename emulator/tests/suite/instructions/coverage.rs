//! Checks that `forms.txt` keeps up with the emulator's table of instructions.

use std::collections::BTreeSet;

use super::forms;

#[allow(dead_code, reason = "only the table is needed")]
#[path = "../../../src/ptx/isa.rs"]
mod isa;

/// Opcodes share lists of modifiers, so the table allows these pairs, which PTX 8.3 does not have.
const NOT_PTX: [(&str, &str); 13] = [
    ("add sub mul mad fma", "approx full"),
    ("div", "sat"),
    ("rcp sqrt", "sat full"),
    ("rsqrt sin cos ex2 lg2", "rn rz rm rp sat full"),
    ("tanh", "rn rz rm rp ftz sat full"),
    ("cvta", "param::func"),
    ("ld", "release acq_rel sc gl wb wt"),
    ("st", "const param::entry acquire acq_rel sc gl nc ca lu cv L2::64B L2::128B L2::256B"),
    ("atom red", "local const param param::entry param::func weak volatile sc gl"),
    ("red", "acquire acq_rel exch cas"),
    ("membar", "weak volatile relaxed acquire release acq_rel sc gpu cluster"),
    ("fence", "weak volatile relaxed acquire release gl"),
    ("bar", "aligned"),
];

#[test]
fn every_opcode_and_modifier_has_a_form() {
    let families = forms::families();
    let mut covered = BTreeSet::new();
    for name in families.iter().flatten().flat_map(|form| form.words()) {
        let opcode = name.split('.').next().unwrap();
        covered.extend(name.split('.').map(|part| (opcode, part)));
    }
    for (opcodes, modifiers) in NOT_PTX {
        for opcode in opcodes.split(' ') {
            covered.extend(modifiers.split(' ').map(|modifier| (opcode, modifier)));
        }
    }
    let mut missing = Vec::new();
    for (name, _, _, modifiers) in isa::OPCODES {
        let opcode = name.to_lowercase();
        let parts = modifiers.iter().flat_map(|list| list.split(' ')).chain([&*opcode]);
        let parts = parts.filter(|part| !covered.contains(&(&opcode, part)));
        missing.extend(parts.map(|part| format!("`{part}` in `{opcode}`")));
    }
    assert!(missing.is_empty(), "add a pattern to forms.txt for {}", missing.join(", "));
}
