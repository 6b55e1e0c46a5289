//! Batched matrix products in cuBLAS's column-major convention, with the same memory checks that a
//! kernel gets.

use std::ops::Range;
use std::sync::Arc;

use half::{bf16, f16};

use crate::error::{Result, ensure};
use crate::memory::{self, Allocation, Owner};
use crate::ptx::Type;
use crate::rounding::{Float, to_tf32};

/// A batch of matrices, described as they are stored.
#[derive(Clone, Copy)]
pub struct Matrices {
    pub name: char,
    pub address: u64,
    pub element: Type,
    pub rows: usize,
    pub columns: usize,
    pub leading: usize,
    pub spacing: Spacing,
    pub transposed: bool,
}

/// How the matrices of a batch are found from its address.
#[derive(Clone, Copy)]
pub enum Spacing {
    /// The first is there, and each is this many elements after the one before.
    Stride(i64),
    /// Their addresses are there, in device memory.
    Listed,
}

/// cuBLAS cannot see listed addresses when it picks a kernel, which may then use vectors this wide.
const LISTED_ALIGNMENT: u64 = 16;

/// What `f32` inputs are rounded to before they are multiplied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    Full,
    Tf32,
    F16,
    Bf16,
}

/// `c = alpha * a * b + beta * c`, for each matrix of a batch.
pub struct Gemm {
    pub owner: Owner,
    pub a: Matrices,
    pub b: Matrices,
    pub c: Matrices,
    pub batch: usize,
    pub alpha: f64,
    pub beta: f64,
    pub precision: Precision,
    /// The address and size of the handle's workspace, which must outlive the call.
    pub workspace: Option<(u64, usize)>,
}

impl Matrices {
    /// The shape as an operand.
    pub fn shape(&self) -> (usize, usize) {
        if self.transposed { (self.columns, self.rows) } else { (self.rows, self.columns) }
    }

    /// The address of each matrix.
    fn starts(&self, owner: Owner, batch: usize) -> Result<Vec<u64>> {
        if let Spacing::Stride(stride) = self.spacing {
            let offset = |index| stride.wrapping_mul((index * self.element.bytes()) as i64);
            return Ok((0..batch).map(|i| self.address.wrapping_add_signed(offset(i))).collect());
        }
        let list = memory::find_for(owner, self.address, batch * size_of::<u64>())?;
        list.require_written(self.address, batch * size_of::<u64>())?;
        let entry = |index| {
            // SAFETY: the whole list is inside the allocation.
            let start =
                unsafe { list.pointer(self.address).cast::<u64>().add(index).read_unaligned() };
            ensure!(
                start.is_multiple_of(LISTED_ALIGNMENT),
                MisalignedAddress,
                "the listed address {start:#x} is not aligned to {LISTED_ALIGNMENT} bytes"
            );
            Ok(start)
        };
        (0..batch).map(entry).collect()
    }

    /// The bytes from the first element of a matrix to the end of its last.
    fn span(&self) -> usize {
        ((self.columns - 1) * self.leading + self.rows).saturating_mul(self.element.bytes())
    }

    /// The stretches of adjacent elements in the matrix at `start`.
    fn runs(&self, start: u64) -> impl Iterator<Item = Range<u64>> {
        let is_dense = self.leading == self.rows;
        let (count, length) =
            if is_dense { (1, self.rows * self.columns) } else { (self.columns, self.rows) };
        let bytes = |elements: usize| (elements * self.element.bytes()) as u64;
        (0..count).map(move |run| {
            let start = start + bytes(run * self.leading);
            start..start + bytes(length)
        })
    }
}

/// A batch whose matrices have been found, each inside an allocation.
struct Found<'a> {
    matrices: &'a Matrices,
    places: Vec<(u64, Arc<Allocation>)>,
}

impl Found<'_> {
    fn runs(&self) -> impl Iterator<Item = Range<u64>> {
        self.places.iter().flat_map(|&(start, _)| self.matrices.runs(start))
    }

    /// The addresses from the lowest element to the highest.
    fn extent(&self) -> Range<u64> {
        let starts = || self.places.iter().map(|&(start, _)| start);
        starts().min().unwrap_or(0)..starts().max().unwrap_or(0) + self.matrices.span() as u64
    }

    fn view(&self, index: usize) -> View {
        let (matrices, (start, allocation)) = (self.matrices, &self.places[index]);
        let strides =
            if matrices.transposed { (matrices.leading, 1) } else { (1, matrices.leading) };
        View { pointer: allocation.pointer(*start), shape: matrices.shape(), strides }
    }
}

fn bytes(run: &Range<u64>) -> usize {
    (run.end - run.start) as usize
}

fn forbid_overlaps(output: &Found, inputs: &[Found]) -> Result {
    let (address, extent) = (output.matrices.address, output.extent());
    let mut written: Vec<_> = output.runs().collect();
    written.sort_unstable_by_key(|run| run.start);
    let is_disjoint = written.windows(2).all(|pair| pair[0].end <= pair[1].start);
    ensure!(is_disjoint, LaunchFailed, "race: the matrices of C at {address:#x} overlap");
    for input in inputs {
        let (name, read) = (input.matrices.name, input.extent());
        let overlaps = |run: Range<u64>| {
            let next = written.get(written.partition_point(|written| written.end <= run.start));
            next.is_some_and(|written| written.start < run.end)
        };
        let is_apart =
            read.end <= extent.start || extent.end <= read.start || !input.runs().any(overlaps);
        ensure!(is_apart, LaunchFailed, "race: C at {address:#x} overlaps {name}");
    }
    Ok(())
}

impl Gemm {
    pub fn run(&self) -> Result {
        let (a, b, c) = (&self.a, &self.b, &self.c);
        if c.rows == 0 || c.columns == 0 || self.batch == 0 {
            return Ok(());
        }
        if let Some((address, bytes)) = self.workspace {
            memory::find_for(self.owner, address, bytes)
                .map_err(|error| error.within("the workspace"))?;
        }
        let output = self.find(c, self.beta != 0.0)?;
        // Without a product, A and B are not read and need not exist.
        let has_product = self.alpha != 0.0 && a.shape().1 > 0;
        let inputs =
            if has_product { vec![self.find(a, true)?, self.find(b, true)?] } else { Vec::new() };
        forbid_overlaps(&output, &inputs)?;

        for (index, (start, allocation)) in output.places.iter().enumerate() {
            let c = output.view(index);
            let (a, b) = match &inputs[..] {
                [left, right] => (left.view(index), right.view(index)),
                _ => (View { shape: (c.shape.0, 0), ..c }, View { shape: (0, c.shape.1), ..c }),
            };
            // SAFETY: the views are inside their allocations, aligned, and C overlaps nothing.
            unsafe { self.multiply(a, b, c) };
            self.c.runs(*start).for_each(|run| allocation.mark_written(run.start, bytes(&run)));
        }
        Ok(())
    }

    fn find<'a>(&self, matrices: &'a Matrices, is_read: bool) -> Result<Found<'a>> {
        let place = |start| {
            let allocation = memory::find_for(self.owner, start, matrices.span())?;
            for run in matrices.runs(start).filter(|_| is_read) {
                allocation.require_written(run.start, bytes(&run))?;
            }
            Ok((start, allocation))
        };
        (matrices.starts(self.owner, self.batch))
            .and_then(|starts| starts.into_iter().map(place).collect())
            .map(|places| Found { matrices, places })
            .map_err(|error| error.within(format_args!("matrix {}", matrices.name)))
    }

    /// The views must be valid for their matrices' element types, and `c` must overlap nothing.
    unsafe fn multiply(&self, a: View, b: View, c: View) {
        macro_rules! call {
            ($gemm:ident, $a:expr, $b:expr, $c:expr) => {{
                let (a, b, c) = ($a, $b, $c);
                let ([ar, ac], [br, bc], [cr, cc]) =
                    (a.signed_strides(), b.signed_strides(), c.signed_strides());
                let (alpha, beta) = (self.alpha as _, self.beta as _);
                matrixmultiply::$gemm(
                    c.shape.0,
                    a.shape.1,
                    c.shape.1,
                    alpha,
                    a.pointer.cast(),
                    ar,
                    ac,
                    b.pointer.cast(),
                    br,
                    bc,
                    beta,
                    c.pointer.cast(),
                    cr,
                    cc,
                )
            }};
        }
        // SAFETY: the caller vouches for the views, and the packed copies outlive their own.
        unsafe {
            match (self.a.element, self.precision) {
                (Type::F64, _) => call!(dgemm, a, b, c),
                (Type::F32, Precision::Full) => call!(sgemm, a, b, c),
                (element, precision) => {
                    let (mut left, mut right) =
                        (a.to_f32(element, precision), b.to_f32(element, precision));
                    let mut sums = c.to_f32(self.c.element, Precision::Full);
                    call!(sgemm, a.packed(&mut left), b.packed(&mut right), c.packed(&mut sums));
                    match self.c.element {
                        Type::F16 => c.store(&sums, f16::from_f32),
                        Type::Bf16 => c.store(&sums, bf16::from_f32),
                        _ => c.store(&sums, |sum| sum),
                    }
                }
            }
        }
    }
}

/// One matrix in host memory. Strides are in elements.
#[derive(Clone, Copy)]
struct View {
    pointer: *mut u8,
    shape: (usize, usize),
    strides: (usize, usize),
}

impl View {
    fn signed_strides(self) -> [isize; 2] {
        [self.strides.0 as isize, self.strides.1 as isize]
    }

    /// A view of the same shape on a column-major copy.
    fn packed(self, values: &mut [f32]) -> Self {
        Self { pointer: values.as_mut_ptr().cast(), shape: self.shape, strides: (1, self.shape.0) }
    }

    /// The elements in column-major order.
    fn elements<T>(self) -> impl Iterator<Item = *mut T> {
        let offset = move |row, column| row * self.strides.0 + column * self.strides.1;
        (0..self.shape.1).flat_map(move |column| {
            (0..self.shape.0)
                .map(move |row| self.pointer.cast::<T>().wrapping_add(offset(row, column)))
        })
    }

    /// The view must be valid for reads of `element`.
    unsafe fn to_f32(self, element: Type, precision: Precision) -> Vec<f32> {
        // SAFETY: the caller's promise.
        unsafe {
            match (element, precision) {
                (Type::F16, _) => self.load(f16::to_f32),
                (Type::Bf16, _) => self.load(bf16::to_f32),
                (_, Precision::Full) => self.load(|value: f32| value),
                (_, Precision::Tf32) => self.load(to_tf32),
                (_, Precision::F16) => self.load(|value| f16::from_f32(value).to_f32()),
                (_, Precision::Bf16) => self.load(|value| bf16::from_f32(value).to_f32()),
            }
        }
    }

    /// The view must be valid for reads of `T`.
    unsafe fn load<T: Float>(self, convert: impl Fn(T) -> f32) -> Vec<f32> {
        let mut values = Vec::with_capacity(self.shape.0 * self.shape.1);
        // SAFETY: the caller's promise.
        self.elements().for_each(|pointer: *mut T| values.push(convert(unsafe { pointer.read() })));
        values
    }

    /// The view must be valid for writes of `T`.
    unsafe fn store<T: Float>(self, values: &[f32], convert: impl Fn(f32) -> T) {
        for (pointer, &value) in self.elements::<T>().zip(values) {
            // SAFETY: the caller's promise.
            unsafe { pointer.write(convert(value)) };
        }
    }
}
