//! Seeded random row programs, for the combinations that nobody thought to write down.

use super::builder::{Case, Program, noise};
use crate::array::DType::{self, BF16, F32, F64, I32};
use crate::array::Scalar;
use crate::plan::{Region, ValueId};
use crate::primitive::{Binary, Reduction, Unary};

/// Each costs a compilation or two. Raise it for a while after a change to the generator.
const COUNT: usize = 24;

struct Dice(usize);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 += 1;
        noise(self.0) % bound
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

pub fn programs() -> Vec<Case> {
    (0..COUNT).map(|seed| program(&mut Dice(seed << 20), seed)).collect()
}

fn program(dice: &mut Dice, seed: usize) -> Case {
    const LENGTHS: [usize; 14] = [2, 3, 8, 12, 17, 32, 64, 130, 257, 600, 2048, 4100, 9001, 20_000];
    let (reduces_rows, reduces_columns) = (dice.below(3) > 0, dice.below(3) == 0);
    let reduces = reduces_rows || reduces_columns;
    let mut room = 1 << 16;
    let mut part = |most_axes: usize, dice: &mut Dice| -> Vec<usize> {
        let count = dice.pick(&[0, 1, 1, 1, 2, 3]).min(most_axes);
        let mut extents: Vec<usize> = (0..count).map(|_| dice.pick(&LENGTHS)).collect();
        extents.iter_mut().for_each(|extent| {
            *extent = (*extent).min(room).max(2);
            room /= *extent;
        });
        extents
    };
    let columns = part(3, dice);
    let rows = part(if reduces { 2 } else { 0 }, dice);
    let groups = part(usize::from(reduces_columns), dice);

    let mut case = Case::new(format!("seed {seed}: {groups:?} {rows:?} {columns:?}"));
    case.program([&groups, &rows, &columns], |p| {
        // Small whole numbers, so that every order of summation gives the same result.
        let stored = dice.pick(&[F32, F32, BF16, F64, I32]);
        let mut values: Vec<ValueId> = (0..=dice.below(3)).map(|_| view(p, dice, stored)).collect();
        for round in 0..=dice.below(3) {
            let (last, other) = (values[values.len() - 1], dice.pick(&values));
            let mut next =
                p.binary(dice.pick(&[Binary::Add, Binary::Sub, Binary::Min]), last, other);
            if reduces_rows && (round == 0 || dice.below(2) == 0) {
                let sign = p.unary(Unary::Sign, next);
                let total = p.reduce(dice.pick(&[Reduction::Sum, Reduction::Max]), sign);
                p.output_rows(total);
                next = p.binary(Binary::Sub, next, total);
            }
            values.push(next);
        }

        let last = values[values.len() - 1];
        if reduces_columns {
            let sign = p.unary(Unary::Sign, last);
            p.output_columns(Reduction::Sum, sign);
            p.output_columns(Reduction::Min, dice.pick(&values));
        }
        if !reduces || dice.below(3) > 0 {
            let (offset, strides, len) = layout(p, dice, false);
            let result = p.case.output(p.dtype(last), len);
            p.store(Region { offset, ..result }, &strides, last);
        }
    });
    case
}

fn view(p: &mut Program, dice: &mut Dice, dtype: DType) -> ValueId {
    let (offset, strides, len) = layout(p, dice, true);
    let seed = dice.below(1 << 20) << 32;
    let at = move |i| Scalar::Int((noise(seed + i) % 41) as i64 - 20);
    let buffer = p.case.input_with(dtype, len, at);
    p.load(Region { offset, ..buffer }, &strides)
}

/// An offset, strides and a length, with two axes perhaps swapped. A view that is only read may
/// also be broadcast, reversed, padded and offset.
fn layout(p: &Program, dice: &mut Dice, is_read: bool) -> (usize, Vec<isize>, usize) {
    let extents = p.program.extents();
    let mut order: Vec<usize> = (0..extents.len()).rev().collect();
    if !order.is_empty() && dice.below(4) == 0 {
        order.swap(0, dice.below(extents.len()));
    }
    let mut rarely = |value: usize| if is_read && dice.below(6) == 0 { value } else { 0 };
    let (start, mut reversed) = (rarely(3), 0);
    let (mut strides, mut len) = (vec![0; extents.len()], 1);
    for axis in order {
        if rarely(1) == 0 {
            let is_reversed = rarely(1) == 1;
            strides[axis] = if is_reversed { -(len as isize) } else { len as isize };
            reversed += if is_reversed { (extents[axis] - 1) * len } else { 0 };
            len *= extents[axis] + rarely(4);
        }
    }
    (start + reversed, strides, start + len)
}
