//! Batched matrix products in cuBLAS's column-major convention, with the same memory checks that a
//! kernel gets.

use std::ops::Range;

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
    /// From one matrix to the next, in elements.
    pub stride: i64,
    pub transposed: bool,
}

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

    fn start(&self, index: usize) -> u64 {
        let bytes = self.stride.wrapping_mul((index * self.element.bytes()) as i64);
        self.address.wrapping_add_signed(bytes)
    }

    /// The addresses from the first element of a batch to its last.
    fn extent(&self, batch: usize) -> Range<u64> {
        let (first, last) = (self.start(0), self.start(batch - 1));
        let bytes =
            ((self.columns - 1) * self.leading + self.rows).saturating_mul(self.element.bytes());
        first.min(last)..first.max(last).saturating_add(bytes as u64)
    }

    /// The stretches of adjacent elements in a batch.
    fn runs(&self, batch: usize) -> impl Iterator<Item = Range<u64>> {
        let is_dense = self.leading == self.rows;
        let (count, length) =
            if is_dense { (1, self.rows * self.columns) } else { (self.columns, self.rows) };
        let bytes = |elements: usize| (elements * self.element.bytes()) as u64;
        (0..if self.stride == 0 { 1 } else { batch }).flat_map(move |index| {
            (0..count).map(move |run| {
                let start = self.start(index) + bytes(run * self.leading);
                start..start + bytes(length)
            })
        })
    }

    fn view(&self, allocation: &Allocation, index: usize) -> View {
        let strides = if self.transposed { (self.leading, 1) } else { (1, self.leading) };
        View { pointer: allocation.pointer(self.start(index)), shape: self.shape(), strides }
    }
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
        let output = self.check(c, self.beta != 0.0)?;
        // Without a product, A and B are not read and need not exist.
        let has_product = self.alpha != 0.0 && a.shape().1 > 0;
        let inputs =
            if has_product { Some([self.check(a, true)?, self.check(b, true)?]) } else { None };
        self.check_overlaps(has_product)?;

        for index in 0..self.batch {
            let c = c.view(&output, index);
            let (a, b) = match &inputs {
                Some([left, right]) => (a.view(left, index), b.view(right, index)),
                None => (View { shape: (c.shape.0, 0), ..c }, View { shape: (0, c.shape.1), ..c }),
            };
            // SAFETY: the views are inside their allocations, aligned, and C overlaps nothing.
            unsafe { self.multiply(a, b, c) };
        }
        c.runs(self.batch)
            .for_each(|run| output.mark_written(run.start, (run.end - run.start) as usize));
        Ok(())
    }

    fn check(&self, matrices: &Matrices, is_read: bool) -> Result<std::sync::Arc<Allocation>> {
        let bytes = |range: &Range<u64>| (range.end - range.start) as usize;
        let extent = matrices.extent(self.batch);
        let checked =
            memory::find_for(self.owner, extent.start, bytes(&extent)).and_then(|allocation| {
                if is_read {
                    matrices
                        .runs(self.batch)
                        .try_for_each(|run| allocation.require_written(run.start, bytes(&run)))?;
                }
                Ok(allocation)
            });
        checked.map_err(|error| error.within(format_args!("matrix {}", matrices.name)))
    }

    fn check_overlaps(&self, has_product: bool) -> Result {
        let (batch, extent) = (self.batch, self.c.extent(self.batch));
        let mut written: Vec<_> = self.c.runs(batch).collect();
        written.sort_unstable_by_key(|run| run.start);
        let is_disjoint = (batch == 1 || self.c.stride != 0)
            && written.windows(2).all(|pair| pair[0].end <= pair[1].start);
        ensure!(
            is_disjoint,
            LaunchFailed,
            "race: the matrices of C at {:#x} overlap",
            self.c.address
        );
        for input in [&self.a, &self.b].into_iter().filter(|_| has_product) {
            let read = input.extent(batch);
            let overlaps = |run: Range<u64>| {
                let next = written.get(written.partition_point(|written| written.end <= run.start));
                next.is_some_and(|written| written.start < run.end)
            };
            let is_apart = read.end <= extent.start
                || extent.end <= read.start
                || !input.runs(batch).any(overlaps);
            ensure!(
                is_apart,
                LaunchFailed,
                "race: C at {:#x} overlaps {}",
                self.c.address,
                input.name
            );
        }
        Ok(())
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
