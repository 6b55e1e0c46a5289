//! The row programs that other steps use for their conversions and their partial results.

use crate::backend::cpu::schedule::Lowering;
use crate::plan::{Access, Affine, Instruction, Level, Region, RowProgram, Sink, Value, ValueId};
use crate::primitive::Reduction;

/// A tensor's place in a buffer.
#[derive(Clone, Debug)]
pub(in crate::backend::cpu) struct Strided {
    pub start: Region,
    pub strides: Vec<isize>,
}

impl Strided {
    pub fn new(start: Region, strides: &[usize]) -> Self {
        Self { start, strides: strides.iter().map(|&stride| stride as isize).collect() }
    }

    pub fn dense(start: Region, extents: &[usize]) -> Self {
        let stride = |axis: usize| extents[axis + 1..].iter().product::<usize>() as isize;
        Self { start, strides: (0..extents.len()).map(stride).collect() }
    }
}

impl From<&Access> for Strided {
    fn from(Access { buffer, position }: &Access) -> Self {
        let start = Region { buffer: *buffer, offset: position.offset };
        Self { start, strides: position.strides.clone() }
    }
}

impl From<Strided> for Access {
    fn from(Strided { start, strides }: Strided) -> Self {
        Self { buffer: start.buffer, position: Affine { offset: start.offset, strides } }
    }
}

/// Copies a tensor, and casts it to the type of its destination.
pub(in crate::backend::cpu) fn copy(
    lowering: &mut Lowering,
    extents: &[usize],
    from: Strided,
    to: Strided,
) {
    lower(lowering, [&[], &[], extents], from, Sink::Element(to.into(), ValueId(0)));
}

/// Reduces a tensor of `[groups, rows, columns]` down its rows, along which `to` has zero strides.
pub(in crate::backend::cpu) fn reduce(
    lowering: &mut Lowering,
    reduction: Reduction,
    parts: [&[usize]; 3],
    from: Strided,
    to: Strided,
) {
    if parts[1].iter().all(|&extent| extent == 1) {
        copy(lowering, &parts.concat(), from, to);
    } else {
        lower(lowering, parts, from, Sink::Columns(to.into(), reduction, ValueId(0)));
    }
}

fn lower(lowering: &mut Lowering, parts: [&[usize]; 3], from: Strided, sink: Sink) {
    let [groups, rows, columns] = parts.map(<[usize]>::to_vec);
    let dtype = lowering.buffer(from.start.buffer).dtype.widened();
    let load = Value { instruction: Instruction::Load(from.into()), dtype, level: Level::Element };
    super::lower(
        lowering,
        &RowProgram { groups, rows, columns, values: vec![load], sinks: vec![sink] },
    );
}
