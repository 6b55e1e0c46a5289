//! Moves the rows of a buffer apart, or into another buffer, by changing the steps' strides.

use std::collections::BTreeMap;

use crate::plan::{
    Access, Affine, Attention, BufferId, Gemm, Gradients, Instruction, Matrix, Region, RowProgram,
    Sink, Step, Strided, WeightedProduct,
};

/// For each buffer, the steps that read or write it, in order and each once.
pub(super) fn users(steps: &[Step], buffers: usize) -> Vec<Vec<usize>> {
    let mut users = vec![Vec::new(); buffers];
    for (index, step) in steps.iter().enumerate() {
        let (reads, writes) = step.buffers();
        reads.iter().chain(&writes).for_each(|buffer| users[buffer.0].push(index));
    }
    users.iter_mut().for_each(Vec::dedup);
    users
}

/// Moves element `row * width + column` of `from` to `row * pitch + column` of `to`.
#[derive(Clone, Copy)]
pub(super) struct Relocation {
    pub from: BufferId,
    pub to: Region,
    pub width: usize,
    pub pitch: usize,
}

/// Makes all the relocations, or none if strides cannot describe one to some user of its buffer.
pub(super) fn relocate(
    relocations: &[Relocation],
    steps: &mut [Step],
    users: &[Vec<usize>],
) -> bool {
    let mut changed = BTreeMap::new();
    for relocation in relocations {
        for &user in &users[relocation.from.0] {
            let step = changed.entry(user).or_insert_with(|| steps[user].clone());
            if relocation.step(step).is_none() {
                return false;
            }
        }
    }
    for (user, step) in changed {
        steps[user] = step;
    }
    true
}

impl Relocation {
    fn step(&self, step: &mut Step) -> Option<()> {
        match step {
            Step::Rows(program) => self.row_program(program),
            Step::Gemm(gemm) => self.gemm(gemm),
            Step::Attention(attention) => self.attention(attention),
            Step::WeightedProduct(product) => {
                let WeightedProduct { examples, positions, rows, columns, .. } = *product;
                self.strided(&mut product.left, &[examples, positions, rows])?;
                self.strided(&mut product.right, &[examples, positions, columns])?;
                self.region(&mut product.weights, examples)?;
                self.region(&mut product.result, rows * columns)
            }
            Step::Conv(_)
            | Step::MaxPool(_)
            | Step::Unpool(_)
            | Step::ScatterAdd(_)
            | Step::Cumsum(_)
            | Step::Host(_)
            | Step::Kernel(_)
            | Step::Collective(_) => None,
        }
    }

    fn attention(&self, step: &mut Attention) -> Option<()> {
        let (heads, batch) = (step.heads(), step.batch.clone());
        let Attention { group, queries, keys, width, value_width, .. } = *step;
        let shape = |heads, positions, width| [&batch[..], &[heads, positions, width]].concat();
        let operands = |[q, k, v, out]: [&mut Strided; 4]| {
            self.strided(q, &shape(group, queries, width))?;
            self.strided(k, &shape(1, keys, width))?;
            self.strided(v, &shape(1, keys, value_width))?;
            self.strided(out, &shape(group, queries, value_width))
        };
        operands([&mut step.q, &mut step.k, &mut step.v, &mut step.out])?;
        if let Some(Gradients { out, q, k, v }) = &mut step.gradients {
            operands([q, k, v, out])?;
        }
        for mask in step.bias.iter_mut().chain(&mut step.allowed) {
            self.strided(mask, &shape(group, queries, keys))?;
        }
        if let Some(seeds) = &mut step.seeds {
            self.region(seeds, heads)?;
        }
        self.region(&mut step.statistics, heads * queries * 2)
    }

    /// Each stride is so many rows and so many columns. The columns must not run off a row's end.
    fn affine(&self, position: &Affine, extents: &[usize]) -> Option<Affine> {
        let (width, pitch) = (self.width as isize, self.pitch as isize);
        let mut first = (position.offset % self.width) as isize;
        let mut last = first;
        for (&stride, &extent) in position.strides.iter().zip(extents) {
            let reach = stride % width * (extent as isize - 1);
            first += reach.min(0);
            last += reach.max(0);
        }
        if first < 0 || last >= width {
            return None;
        }
        let moved = |distance: isize| distance / width * pitch + distance % width;
        let strides = position.strides.iter().map(|&stride| moved(stride)).collect();
        Some(Affine { offset: self.to.offset + moved(position.offset as isize) as usize, strides })
    }

    fn strided(&self, tensor: &mut Strided, extents: &[usize]) -> Option<()> {
        if tensor.start.buffer == self.from {
            let strides = tensor.strides.iter().map(|&stride| stride as isize).collect();
            let moved = self.affine(&Affine { offset: tensor.start.offset, strides }, extents)?;
            tensor.start = Region { buffer: self.to.buffer, offset: moved.offset };
            tensor.strides = moved.strides.into_iter().map(isize::unsigned_abs).collect();
        }
        Some(())
    }

    fn region(&self, region: &mut Region, len: usize) -> Option<()> {
        let mut tensor = Strided { start: *region, strides: vec![1] };
        self.strided(&mut tensor, &[len])?;
        *region = tensor.start;
        Some(())
    }

    fn gemm(&self, gemm: &mut Gemm) -> Option<()> {
        let Gemm { batch, m, n, k, a, b, c, epilogue, precise: _ } = gemm;
        if let Some(bias) = &mut epilogue.bias {
            self.region(bias, *n)?;
        }
        self.matrix(a, batch, [*m, *k])?;
        self.matrix(b, batch, [*k, *n])?;
        for result in [c].into_iter().chain(&mut epilogue.addend).chain(&mut epilogue.preactivation)
        {
            self.matrix(result, batch, [*m, *n])?;
        }
        Some(())
    }

    fn matrix(&self, matrix: &mut Matrix, batch: &[usize], shape: [usize; 2]) -> Option<()> {
        let lines = if matrix.transposed { [shape[1], shape[0]] } else { shape };
        let strides = [&matrix.batch_strides[..], &[matrix.leading, 1]].concat();
        let mut tensor = Strided { start: matrix.start, strides };
        self.strided(&mut tensor, &[batch, &lines].concat())?;
        matrix.start = tensor.start;
        matrix.leading = tensor.strides[batch.len()];
        matrix.batch_strides = tensor.strides[..batch.len()].to_vec();
        Some(())
    }

    fn row_program(&self, program: &mut RowProgram) -> Option<()> {
        while let Some(axis) = self.axis_over_rows(program) {
            split_axis(program, axis, self.width);
        }
        let extents = program.extents();
        let moved = |access: &mut Access| {
            if access.buffer == self.from {
                access.position = self.affine(&access.position, &extents)?;
                access.buffer = self.to.buffer;
            }
            Some(())
        };
        for value in &mut program.values {
            match &mut value.instruction {
                Instruction::Load(access) => moved(access)?,
                // Its index is one more axis.
                Instruction::Gather { table, stride, extent, .. } if table.buffer == self.from => {
                    table.position.strides.push(*stride);
                    table.position =
                        self.affine(&table.position, &[&extents[..], &[*extent]].concat())?;
                    *stride = table.position.strides.pop()?;
                    table.buffer = self.to.buffer;
                }
                _ => {}
            }
        }
        program.sinks.iter_mut().map(Sink::access_mut).try_for_each(moved)
    }

    /// An axis along which the program goes through several whole rows as if they were one.
    fn axis_over_rows(&self, program: &RowProgram) -> Option<usize> {
        let extents = program.extents();
        let accesses = program.loads().chain(program.sinks.iter().map(Sink::access));
        accesses.filter(|access| access.buffer == self.from).find_map(|access| {
            let mut axes = access.position.strides.iter().zip(&extents);
            axes.position(|(&stride, &extent)| {
                stride == 1 && extent > self.width && extent.is_multiple_of(self.width)
            })
        })
    }
}

/// Makes two axes of one, the second with `inner` elements. The points and their order stay.
fn split_axis(program: &mut RowProgram, axis: usize, inner: usize) {
    let mut within = axis;
    for part in [&mut program.groups, &mut program.rows, &mut program.columns] {
        if within < part.len() {
            part[within] /= inner;
            part.insert(within + 1, inner);
            break;
        }
        within -= part.len();
    }
    for Affine { strides, .. } in program.positions_mut() {
        strides.insert(axis, strides[axis] * inner as isize);
    }
}
