//! A warp's registers, laid out so that loops over its lanes vectorise.

use half::{bf16, f16};

use crate::ptx::Type;

pub const WARP: usize = 32;

/// One value for each thread of a warp.
pub type Lanes<T> = [T; WARP];

/// One bit for each thread of a warp.
pub type Mask = u32;

pub const ALL: Mask = Mask::MAX;

#[inline(always)]
pub fn each_lane<T: Copy + Default>(mut value: impl FnMut(usize) -> T) -> Lanes<T> {
    let mut values = [T::default(); WARP];
    for (lane, slot) in values.iter_mut().enumerate() {
        *slot = value(lane);
    }
    values
}

#[inline(always)]
pub fn has_lane(mask: Mask, lane: usize) -> bool {
    mask & (1 << lane) != 0
}

/// The lanes for which `test` holds.
#[inline(always)]
pub fn mask_where(test: impl Fn(usize) -> bool) -> Mask {
    (0..WARP).fold(0, |mask, lane| mask | if test(lane) { 1 << lane } else { 0 })
}

#[inline(always)]
pub fn first_lane(mask: Mask) -> usize {
    mask.trailing_zeros() as usize % WARP
}

#[inline(always)]
pub fn lanes_of(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| first_lane(mask));
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// A Rust type that stands for a PTX type.
pub trait Value: Copy + Default + Send + Sync + 'static {
    const TYPE: Type;
    /// Takes the low bits.
    fn from_raw(raw: u64) -> Self;
    /// Extends signed integers by their sign and all else by zeros.
    fn to_raw(self) -> u64;
}

macro_rules! values {
    (integers $($rust:ty: $ptx:ident),*) => {
        $(values!($rust, $ptx, |raw| raw as $rust, |value| value as u64);)*
    };
    (floats $($rust:ty: $ptx:ident),*) => {
        $(values!($rust, $ptx, |raw| <$rust>::from_bits(raw as _), |value| value.to_bits() as _);)*
    };
    ($rust:ty, $ptx:ident, |$raw:ident| $from:expr, |$value:ident| $to:expr) => {
        impl Value for $rust {
            const TYPE: Type = Type::$ptx;
            #[inline(always)]
            fn from_raw($raw: u64) -> Self {
                $from
            }
            #[inline(always)]
            fn to_raw(self) -> u64 {
                let $value = self;
                $to
            }
        }
    };
}
values!(integers u8: U8, u16: U16, u32: U32, u64: U64, i8: S8, i16: S16, i32: S32, i64: S64);
values!(floats f16: F16, bf16: Bf16, f32: F32, f64: F64);

/// A row of the register file. A 64-bit register has its high halves in the next row, so reading
/// it as a narrower type truncates it, as PTX asks. A predicate is a [`Mask`] in the first word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register(pub u32);

impl Register {
    pub fn high(self) -> Self {
        Self(self.0 + 1)
    }
}

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Row(Lanes<u32>);

#[derive(Default)]
pub struct Registers(Vec<Row>);

impl Registers {
    pub fn reserve(&mut self, rows: u32) {
        if self.0.len() < rows as usize {
            self.0.resize(rows as usize, Row::default());
        }
    }

    #[inline(always)]
    pub fn row(&self, register: Register) -> &Lanes<u32> {
        &self.0[register.0 as usize].0
    }

    #[inline(always)]
    pub fn set_row(&mut self, register: Register, mask: Mask, values: Lanes<u32>) {
        let row = &mut self.0[register.0 as usize].0;
        *row = if mask == ALL {
            values
        } else {
            each_lane(|lane| {
                let chosen = u32::from(has_lane(mask, lane)).wrapping_neg();
                values[lane] & chosen | row[lane] & !chosen
            })
        };
    }

    #[inline(always)]
    pub fn get<T: Value>(&self, register: Register) -> Lanes<T> {
        let low = self.row(register);
        if T::TYPE.bits() == 64 {
            let high = self.row(register.high());
            each_lane(|lane| T::from_raw(u64::from(high[lane]) << 32 | u64::from(low[lane])))
        } else {
            each_lane(|lane| T::from_raw(low[lane].into()))
        }
    }

    #[inline(always)]
    pub fn set<T: Value>(&mut self, register: Register, mask: Mask, values: Lanes<T>) {
        self.set_row(register, mask, each_lane(|lane| values[lane].to_raw() as u32));
        if T::TYPE.bits() == 64 {
            let high = each_lane(|lane| (values[lane].to_raw() >> 32) as u32);
            self.set_row(register.high(), mask, high);
        }
    }

    /// Reads a register whose type is only known at run time.
    pub fn get_raw(&self, register: Register, element: Type) -> Lanes<u64> {
        if element.bits() == 64 {
            self.get(register)
        } else {
            let row = self.row(register);
            each_lane(|lane| row[lane].into())
        }
    }

    pub fn set_raw(&mut self, register: Register, element: Type, mask: Mask, values: Lanes<u64>) {
        if element.bits() == 64 {
            self.set(register, mask, values);
        } else {
            self.set_row(register, mask, each_lane(|lane| values[lane] as u32));
        }
    }

    /// Fills the high half of a 64-bit register that was given a narrower value.
    #[inline(always)]
    pub fn extend(&mut self, register: Register, mask: Mask, signed: bool) {
        let low = self.get::<i32>(register);
        self.set(register.high(), mask, each_lane(|lane| low[lane] >> 31 & -i32::from(signed)));
    }

    #[inline(always)]
    pub fn predicate(&self, register: Register) -> Mask {
        self.row(register)[0]
    }

    #[inline(always)]
    pub fn set_predicate(&mut self, register: Register, mask: Mask, value: Mask) {
        let word = &mut self.0[register.0 as usize].0[0];
        *word = *word & !mask | value & mask;
    }
}
