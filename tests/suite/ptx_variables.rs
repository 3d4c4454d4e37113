//! The variables that PTX declares. The expected names and sizes are the symbols in the cubins of `ptxas` 13.0.

use crate::support::*;

fn variables(declarations: &str) -> Vec<GlobalInfo> {
    let text = format!(".version 8.8\n.target sm_90\n.address_size 64\n{declarations}\n");
    ImageInfo::parse(text).and_then(|image| image.globals()).unwrap()
}

#[test]
fn every_form_of_declaration_gives_the_sizes_that_ptxas_gives() {
    for (declarations, expected) in [
        (".global .u32 a[4], b[2];", "a:16 b:8"),
        (".global .s32 a[][2] = {{1,2},{3,4},{5}};", "a:24"),
        (".global .s32 a[][2][3] = {{{1},{2}},{{3}}};", "a:48"),
        (".global .f16x2 a[3], b;", "a:12 b:4"),
        (".global .v2 .f16x2 a; .global .b128 b;", "a:8 b:16"),
        (".global .v2.u32 a = {1,2}, b[] = {{1,2},{3,4},{5,6}};", "a:8 b:24"),
        (".global .v4 .f32 a[3], b;", "a:48 b:16"),
        (".global .u32 a[8] = {1,2}, b[0] = {1,2};", "a:32 b:8"),
        (".global .u32 a[4U], b[0b11], c[010], d[0XA], e[WARP_SZ];", "a:16 b:12 c:32 d:40 e:128"),
        (".global .u32 a = (1+2)*3, b = 1<2 ? 3 : 4, c[] = {1<<2, (3), -1};", "a:4 b:4 c:12"),
        (".global .f32 a[] = {1.5e+3, 0f3F800000, .5}, b;", "a:12 b:4"),
        (
            ".global .u32 a; .global .u64 p[] = {generic(a), generic(a)+4, a}, q = a;",
            "a:4 p:24 q:8",
        ),
        (".global .u32 a; .global .u8 p[] = {0xff(a), 0xff00(generic(a)+4)};", "a:4 p:2"),
        (".align 8 .global .u32 a; .global .align 256 .b8 b[3], c[5];", "a:4 b:3 c:5"),
        (".common .global .u32 a, b; .visible .const .u32 c[2], d = 3;", "a:4 b:4 c:8 d:4"),
        (".extern .global .u32 a[]; .visible .global .u32 a[4];", "a:16"),
        (".global .texref a, b; .shared .u32 c[4], d; .global .u32 e;", "e:4"),
        (".global .b8 a[5000000000];", "a:5000000000"),
        (".global .u32 a$b, _c, $d, %e;", "a$b:4 _c:4 $d:4 %e:4"),
        (".global .u32 a<4>, b;", "b:4"),
        (".global .u32 a<12>; .global .u64 p[] = {a1, a11, a1};", "p:24 a1:4 a11:4"),
    ] {
        let found = variables(declarations);
        let found: Vec<_> =
            found.iter().map(|one| format!("{}:{}", one.name(), one.size())).collect();
        assert_eq!(found.join(" "), expected, "{declarations}");
    }
}

#[test]
fn a_qualifier_holds_for_its_whole_list_and_no_further() {
    let found = variables(
        ".extern .align 8 .global .u32 x, y; .extern .shared .b8 z[];\n\
         .global .align 8 .attribute(.managed) .u32 a, b[2]; .const .u32 c, d;\n\
         .attribute(.managed) .global .u32 e; .global .u32 f;",
    );
    let [managed, constant] = [GlobalKind::Managed, GlobalKind::Constant];
    let expected = [managed, managed, constant, constant, managed, GlobalKind::Device];
    assert_eq!(found.iter().map(GlobalInfo::kind).collect::<Vec<_>>(), expected);

    let names: Vec<_> = (0..500).map(|index| format!("v{index}")).collect();
    let found = variables(&format!(".global .u8 {};", names.join(", ")));
    assert!(found.iter().map(GlobalInfo::name).eq(&names));
}

/// `docs/images.md` states these differences from the cubin.
#[test]
fn only_definitions_at_module_scope_are_listed() {
    for (declarations, expected) in [
        (".entry k() { .global .u32 inner[3]; .const .u32 c; ret; } .global .u32 b;", "b"),
        (".extern .global .u32 a; .global .u32 b;", "b"),
        (".global .u32 a<4>; .entry k() { .reg .u32 a1; mov.u32 a1, 0; ret; }", "a1"),
    ] {
        let found = variables(declarations);
        assert!(found.iter().map(GlobalInfo::name).eq([expected]), "{declarations}: {found:?}");
    }
}
