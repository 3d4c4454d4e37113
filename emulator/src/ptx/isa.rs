//! The instructions, modifiers and types that the interpreter knows.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Class {
    /// Untyped bits and predicates too.
    Unsigned,
    Signed,
    Float,
    BrainFloat,
    /// An `f32` whose low 13 bits do not count.
    TensorFloat,
    Float8 {
        fraction_bits: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Type {
    pub class: Class,
    /// Of one value. A predicate has one.
    pub bits: u32,
    /// Two values in one register.
    pub packed: bool,
}

impl Type {
    pub const PREDICATE: Self = Self::new(Class::Unsigned, 1);
    pub const U32: Self = Self::new(Class::Unsigned, 32);
    pub const U64: Self = Self::new(Class::Unsigned, 64);
    pub const F64: Self = Self::new(Class::Float, 64);

    pub const fn new(class: Class, bits: u32) -> Self {
        Self { class, bits, packed: false }
    }

    pub fn parse(name: &str) -> Option<Self> {
        let (class, bits) = match name {
            "pred" => return Some(Self::PREDICATE),
            "bf16" | "bf16x2" => (Class::BrainFloat, 16),
            "f16" | "f16x2" => (Class::Float, 16),
            "f32" => (Class::Float, 32),
            "f64" => (Class::Float, 64),
            "tf32" => (Class::TensorFloat, 32),
            "e4m3" | "e4m3x2" => (Class::Float8 { fraction_bits: 3 }, 8),
            "e5m2" | "e5m2x2" => (Class::Float8 { fraction_bits: 2 }, 8),
            "u16x2" => (Class::Unsigned, 16),
            "s16x2" => (Class::Signed, 16),
            "u4" => (Class::Unsigned, 4),
            "s4" => (Class::Signed, 4),
            _ => {
                let bits =
                    name.get(1..)?.parse().ok().filter(|bits| [8, 16, 32, 64].contains(bits))?;
                match &name[..1] {
                    "b" | "u" => (Class::Unsigned, bits),
                    "s" => (Class::Signed, bits),
                    _ => return None,
                }
            }
        };
        Some(Self { class, bits, packed: name.ends_with("x2") })
    }

    pub fn bytes(self) -> usize {
        (self.bits as usize).div_ceil(8) << usize::from(self.packed)
    }

    pub fn is_float(self) -> bool {
        !matches!(self.class, Class::Unsigned | Class::Signed)
    }

    /// Of all its values.
    pub fn register_bits(self) -> u32 {
        self.bits << u32::from(self.packed)
    }

    /// The number that the low bits of a register hold.
    pub fn integer(self, register: u64) -> i128 {
        let unused = 64 - self.register_bits();
        match self.class {
            Class::Signed => ((register << unused) as i64 >> unused).into(),
            _ => (register << unused >> unused).into(),
        }
    }

    pub fn clamp(self, value: i128) -> i128 {
        match self.class {
            Class::Signed => value.clamp(-1 << (self.bits - 1), (1 << (self.bits - 1)) - 1),
            _ => value.clamp(0, (1 << self.bits) - 1),
        }
    }
}

macro_rules! modifiers {
    ($($name:ident)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(super) enum Mod { $($name,)* }

        impl Mod {
            fn parse(text: &str) -> Option<Self> {
                let text = text.replace('_', "");
                $(if text.eq_ignore_ascii_case(stringify!($name)) { return Some(Self::$name) })*
                None
            }
        }
    };
}

modifiers! {
    Rn Rz Rm Rp Rni Rzi Rmi Rpi Ftz Sat Approx Nan Lo Hi Wide Cc Shiftamt L R Clamp To
    Eq Ne Lt Le Gt Ge Ls Hs Equ Neu Ltu Leu Gtu Geu Num And Or Xor
    Finite Infinite Number Notanumber Normal Subnormal
    Global Shared Local V2 V4 Volatile Relaxed Acquire Release
    Add Inc Dec Min Max Exch Cas Up Down Bfly Idx All Any Uni Ballot Popc Warp Red
    Rna Relu Satfinite Xorsign Wrap F4e B4e Rc8 Ecl Ecr Rc16 Cta AcqRel Aligned Arrive
    CommitGroup WaitGroup WaitAll Mbarrier Noinc CacheHint IgnoreSource
    Init Inval ArriveDrop ExpectTx CompleteTx TestWait TryWait Parity PendingCount
    Mma Store A B Row Trans
}

#[derive(Clone, Copy, Default)]
pub(super) struct Mods(u128);

impl Mods {
    pub fn only(modifier: Mod) -> Self {
        Self(1 << modifier as u32)
    }

    pub const fn of(modifiers: &[Mod]) -> Self {
        match modifiers {
            [] => Self(0),
            [first, rest @ ..] => Self(1 << *first as u32 | Self::of(rest).0),
        }
    }

    pub fn is_within(self, others: Self) -> bool {
        self.0 & !others.0 == 0
    }

    pub fn meets(self, others: Self) -> bool {
        self.0 & others.0 != 0
    }

    pub fn with(self, modifier: Mod) -> Self {
        Self(self.0 | Self::only(modifier).0)
    }

    pub fn without(self, modifier: Mod) -> Self {
        Self(self.0 & !Self::only(modifier).0)
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn has(self, modifier: Mod) -> bool {
        self.0 >> modifier as u32 & 1 == 1
    }

    pub fn first_of(self, choices: &[Mod]) -> Option<Mod> {
        choices.iter().copied().find(|&choice| self.has(choice))
    }
}

const ROUNDING: &str = "rn rz rm rp ftz sat approx full";
const COMPARISON: &str =
    "eq ne lt le gt ge lo ls hi hs equ neu ltu leu gtu geu num nan and or xor ftz";
const ORDERING: &str = "weak volatile relaxed acquire release acq_rel sc cta cluster gl gpu sys";
const SPACES: &str =
    "global shared shared::cta shared::cluster local const param param::entry param::func";
const CACHING: &str = "nc ca cg cs lu cv wb wt L1::evict_first L1::evict_last L1::evict_normal \
    L1::evict_unchanged L1::no_allocate L2::64B L2::128B L2::256B L2::cache_hint";
const ATOMIC: &str = "add inc dec min max and or xor exch cas noftz v2 v4 v8 L2::cache_hint";
const EXTREMES: &str = "ftz NaN xorsign abs relu";
const TILES: &str = "sync aligned m8n8 x1 x2 x4 trans shared shared::cta";
const PRODUCTS: &str = "sync aligned row col satfinite rn rz rm rp m8n8k4";

/// Each opcode with its fewest operands, and the modifiers that it either obeys or may ignore.
/// Each needs a case in `tests/suite/instructions/forms.txt`.
macro_rules! opcodes {
    ($($name:ident $operands:literal [$($allowed:expr),*],)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(super) enum Opcode { $($name,)* ClusterArrive, ClusterWait, Mapa, Unsupported }

        pub(super) const OPCODES: &[(&str, Opcode, usize, &[&str])] =
            &[$((stringify!($name), Opcode::$name, $operands, &[$($allowed),*]),)*];
    };
}

opcodes! {
    Add 3 [ROUNDING, "cc"], Sub 3 [ROUNDING, "cc"], Addc 3 ["cc"], Subc 3 ["cc"],
    Mul 3 [ROUNDING, "lo hi wide"], Mad 4 [ROUNDING, "lo hi wide cc"], Madc 4 ["lo hi cc"],
    Mul24 3 ["lo hi"], Mad24 4 ["lo hi sat"], Fma 4 [ROUNDING, "relu"], Div 3 [ROUNDING], Rem 3 [], Sad 4 [],
    Dp4a 4 [], Dp2a 4 ["lo hi"],
    Abs 2 ["ftz"], Neg 2 ["ftz"], Min 3 [EXTREMES], Max 3 [EXTREMES], Copysign 3 [],
    Rcp 2 [ROUNDING], Sqrt 2 [ROUNDING], Rsqrt 2 [ROUNDING], Sin 2 [ROUNDING], Cos 2 [ROUNDING],
    Ex2 2 [ROUNDING], Lg2 2 [ROUNDING], Tanh 2 [ROUNDING],
    And 3 [], Or 3 [], Xor 3 [], Not 2 [], Cnot 2 [], Lop3 5 [], Shl 3 [], Shr 3 [], Shf 4 ["l r clamp wrap"],
    Popc 2 [], Clz 2 [], Brev 2 [], Bfind 2 ["shiftamt"], Bfe 4 [], Bfi 5 [], Prmt 4 ["f4e b4e rc8 ecl ecr rc16"],
    Bmsk 3 ["clamp wrap"], Szext 3 ["clamp wrap"], Fns 4 [],
    Setp 3 [COMPARISON], Set 3 [COMPARISON], Selp 4 [], Slct 4 ["ftz"],
    Testp 2 ["finite infinite number notanumber normal subnormal"],
    Mov 2 [], Cvt 2 ["rn rz rm rp rni rzi rmi rpi rna ftz sat relu satfinite"],
    Cvta 2 ["to", SPACES], Isspacep 2 ["global shared local"],
    Ld 2 [SPACES, ORDERING, CACHING, "v2 v4"], Ldu 2 ["global v2 v4"], St 2 [SPACES, ORDERING, CACHING, "v2 v4"],
    Atom 3 [SPACES, ORDERING, ATOMIC], Red 2 [SPACES, ORDERING, ATOMIC],
    Membar 0 [ORDERING], Fence 0 [ORDERING, "proxy async"],
    Prefetch 1 ["global local L1 L2 L2::evict_last L2::evict_normal"], Prefetchu 1 ["L1"],
    Createpolicy 1 ["fractional range cvt global L2 L2::evict_last L2::evict_normal L2::evict_first L2::evict_unchanged"],
    Applypriority 2 ["global L2::evict_normal"], Discard 2 ["global L2"],
    Cp 0 ["async ca cg shared shared::cta global L2::cache_hint L2::64B L2::128B L2::256B",
        "commit_group wait_group wait_all mbarrier arrive noinc"],
    Mbarrier 1 ["init inval arrive arrive_drop noComplete expect_tx complete_tx test_wait try_wait parity pending_count",
        "shared shared::cta shared::cluster relaxed acquire release cta cluster"],
    Ldmatrix 2 [TILES], Stmatrix 2 [TILES], Movmatrix 2 ["sync aligned m8n8 trans"],
    Mma 4 [PRODUCTS, "m8n8k16 m8n8k32 m16n8k4 m16n8k8 m16n8k16 m16n8k32 m16n8k64"],
    Wmma 2 [PRODUCTS, "load store mma a b c d global shared shared::cta m16n16k16 m8n32k16 m32n8k16 m16n16k8"],
    Griddepcontrol 0 ["launch_dependents wait"],
    Bra 1 ["uni"], Brx 2 ["idx uni"], Call 1 ["uni"], Ret 0 ["uni"], Exit 0 [], Trap 0 [], Nanosleep 1 [],
    Bar 1 ["sync arrive cta aligned warp red popc and or"], Barrier 1 ["sync arrive cta aligned red popc and or"],
    Shfl 5 ["sync up down bfly idx"], Vote 3 ["sync all any uni ballot"], Activemask 1 [],
    Elect 2 ["sync"], Match 3 ["sync any all"], Redux 3 ["sync add min max and or xor"],
}

/// The rest of PTX. These load, and fail by name if a thread reaches them.
const UNSUPPORTED: &str = "alloca brkpt clusterlaunchcontrol getctarank istypep mapa multimem pmevent \
    setmaxnreg stackrestore stacksave suld suq sured sust tcgen05 tensormap tex tld4 \
    txq vabsdiff vabsdiff2 vabsdiff4 vadd vadd2 vadd4 vavrg2 vavrg4 vmad vmax vmax2 vmax4 vmin vmin2 vmin4 \
    vset vset2 vset4 vshl vshr vsub vsub2 vsub4 wgmma";

impl Opcode {
    pub fn is_for_matrices(self) -> bool {
        matches!(self, Self::Ldmatrix | Self::Stmatrix | Self::Movmatrix | Self::Mma | Self::Wmma)
    }
}

pub(super) struct Decoded {
    pub opcode: Opcode,
    pub mods: Mods,
    pub types: Vec<Type>,
    pub fewest_operands: usize,
}

/// Decodes a name such as `ld.global.v4.f32`. None if PTX has no such mnemonic.
pub(super) fn decode(name: &str) -> Option<Decoded> {
    let mut parts = name.split('.');
    let mnemonic = parts.next()?;
    let listed = |list: &str, word: &str| list.split(' ').any(|entry| entry == word);
    let unsupported = Decoded {
        opcode: Opcode::Unsupported,
        mods: Mods(0),
        types: Vec::new(),
        fewest_operands: 0,
    };
    // These span the blocks of a cluster, so the tests of launch attributes check them, not those of single forms.
    for (prefix, opcode, fewest_operands) in [
        ("barrier.cluster.arrive", Opcode::ClusterArrive, 0),
        ("barrier.cluster.wait", Opcode::ClusterWait, 0),
        ("mapa.u64", Opcode::Mapa, 3),
        ("mapa.shared::cluster", Opcode::Mapa, 3),
    ] {
        if name.starts_with(prefix) {
            return Some(Decoded {
                opcode,
                fewest_operands,
                types: vec![Type::U64],
                ..unsupported
            });
        }
    }
    let Some(&(_, opcode, fewest_operands, allowed)) =
        OPCODES.iter().find(|(known, ..)| known.eq_ignore_ascii_case(mnemonic))
    else {
        return listed(UNSUPPORTED, mnemonic).then_some(unsupported);
    };
    let (mut mods, mut types) = (Mods(0), Vec::new());
    for part in parts {
        if let Some(ty) = Type::parse(part) {
            types.push(ty);
        } else if !allowed.iter().any(|list| listed(list, part)) {
            return Some(unsupported);
        } else if let Some(modifier) =
            Mod::parse(part.trim_start_matches("L2::").split("::").next()?)
        {
            mods = mods.with(modifier);
        }
    }
    Some(Decoded { opcode, mods, types, fewest_operands })
}
