//! Arrays in host memory whose element type is known only at run time.

use std::fmt;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use ndarray::{ArrayBase, ArrayViewD, Data, Dimension};

use super::storage::{Recycler, Storage};
use super::{Convert, DType, Element, Scalar, TensorType, with_element};
use crate::error::{Bytes, Result, ensure, error};

/// A row-major array in host memory, of any [`DType`]: what a run returns.
///
/// It converts from `ndarray` arrays, slices and scalars, and [`view`](Self::view) lends it to
/// `ndarray` without a copy. Equality compares bits, so NaN equals itself and `0.0` is not `-0.0`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Array {
    ty: TensorType,
    storage: Storage,
}

impl Array {
    /// An array of zeros.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        let ty = TensorType::new(dtype, shape).checked()?;
        let storage = Storage::zeroed(ty.bytes()).ok_or_else(|| {
            error!(OutOfMemory, "the host cannot allocate {} for {ty}", Bytes(ty.bytes()))
        })?;
        Ok(Self { ty, storage })
    }

    /// Arrays with any contents, to be overwritten. Memory that is new is first shown to `prepare`.
    pub(crate) fn recycled(
        types: &[TensorType],
        recycler: &Recycler,
        prepare: impl Fn(&mut [u8]),
    ) -> Result<Vec<Self>> {
        let spares = recycler.take(types.iter().map(TensorType::bytes));
        let array = |(ty, spare): (&TensorType, Option<Storage>)| {
            let mut array = match spare {
                Some(storage) => Self { ty: ty.clone(), storage },
                None => {
                    let mut array = Self::zeros(ty.dtype, &ty.shape)?;
                    prepare(array.bytes_mut());
                    array
                }
            };
            recycler.adopt(&mut array.storage);
            Ok(array)
        };
        types.iter().zip(spares).map(array).collect()
    }

    /// An array of the given shape that holds `values` in row-major order.
    pub fn new<T: Element>(shape: &[usize], values: &[T]) -> Result<Self> {
        let ty = TensorType::new(T::DTYPE, shape).checked()?;
        ensure!(ty.len() == values.len(), Shape, "{} values cannot fill {ty}", values.len());
        Ok(Self::from_bytes(ty, bytemuck::cast_slice(values)))
    }

    /// `bytes` must be `ty.bytes()` long.
    pub(crate) fn from_bytes(ty: TensorType, bytes: &[u8]) -> Self {
        debug_assert_eq!(bytes.len(), ty.bytes());
        Self { ty, storage: Storage::copy_of(bytes) }
    }

    /// Casts each of `ty.len()` values to `ty.dtype`.
    pub(crate) fn from_scalars(ty: TensorType, values: impl Iterator<Item = Scalar>) -> Self {
        with_element!(ty.dtype, T => {
            let values: Vec<T> = values.map(T::from_scalar).collect();
            Self::from_bytes(ty, bytemuck::cast_slice(&values))
        })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.ty.dtype
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.ty.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.ty.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The elements in row-major order. Fails unless `T` is the element type.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        if T::DTYPE != self.dtype() {
            let error = error!(DType, "cannot read {} as {}", self.ty, T::DTYPE);
            return Err(error.help("name the array's own type, or `cast` it first"));
        }
        bytemuck::checked::try_cast_slice(self.bytes())
            .map_err(|_| error!(DType, "{} holds a byte that is neither 0 nor 1", self.ty))
    }

    /// An `ndarray` view. Fails unless `T` is the element type.
    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        ArrayViewD::from_shape(self.shape(), self.as_slice()?)
            .map_err(|cause| error!(Shape, "cannot view {}: {cause}", self.ty))
    }

    /// The only element. Fails unless there is exactly one, of type `T`.
    pub fn item<T: Element>(&self) -> Result<T> {
        ensure!(self.len() == 1, Shape, "`item` needs exactly one element, got {}", self.ty);
        Ok(self.as_slice()?[0])
    }

    /// The elements in row-major order, each cast to `T`.
    pub fn to_vec<T: Element>(&self) -> Vec<T> {
        match self.as_slice() {
            Ok(values) => values.to_vec(),
            Err(_) => self.scalars().map(T::from_scalar).collect(),
        }
    }

    /// A copy with each element cast to `dtype`.
    pub fn cast(&self, dtype: DType) -> Self {
        let ty = TensorType::new(dtype, self.shape());
        match (self.dtype(), dtype) {
            (from, to) if from == to => self.clone(),
            // Whole models are loaded this way, so it is done with vectors and no third copy.
            (DType::BF16, DType::F32) => self.widened(ty, <[bf16]>::convert_to_f32_slice),
            (DType::F16, DType::F32) => self.widened(ty, <[f16]>::convert_to_f32_slice),
            _ => Self::from_scalars(ty, self.scalars()),
        }
    }

    fn widened<T: bytemuck::Pod>(&self, ty: TensorType, convert: fn(&[T], &mut [f32])) -> Self {
        let mut wide = Self { storage: Storage::zeroed_or_abort(ty.bytes()), ty };
        convert(bytemuck::cast_slice(self.bytes()), bytemuck::cast_slice_mut(wide.bytes_mut()));
        wide
    }

    /// The same elements in another shape.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        let ty = TensorType::new(self.dtype(), shape).checked()?;
        ensure!(ty.len() == self.len(), Shape, "cannot reshape {} to {shape:?}", self.ty);
        Ok(Self { ty, ..self })
    }

    pub(crate) fn ty(&self) -> &TensorType {
        &self.ty
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        self.storage.bytes()
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        self.storage.bytes_mut()
    }

    /// The element at a row-major position.
    pub(crate) fn scalar(&self, position: usize) -> Scalar {
        let size = self.dtype().size();
        let bytes = &self.bytes()[position * size..][..size];
        // Only a boolean can have invalid bits, and any such byte is true.
        with_element!(self.dtype(), T => bytemuck::checked::try_from_bytes::<T>(bytes)
            .map_or(Scalar::Int(1), |value| value.to_scalar()))
    }

    /// Sets each element to a function of its row-major position, cast to the element type.
    pub(crate) fn fill_with(&mut self, value: impl Fn(usize) -> Scalar) {
        let (dtype, size) = (self.dtype(), self.dtype().size());
        let elements = self.bytes_mut().chunks_exact_mut(size).enumerate();
        with_element!(dtype, T => for (position, bytes) in elements {
            bytes.copy_from_slice(bytemuck::bytes_of(&T::from_scalar(value(position))));
        })
    }

    pub(crate) fn scalars(&self) -> impl Iterator<Item = Scalar> {
        (0..self.len()).map(|position| self.scalar(position))
    }
}

impl<T: Element, S: Data<Elem = T>, D: Dimension> From<&ArrayBase<S, D>> for Array {
    fn from(array: &ArrayBase<S, D>) -> Self {
        let row_major = array.as_standard_layout();
        let values = row_major.as_slice().expect("a standard layout is contiguous");
        Self::from_bytes(TensorType::new(T::DTYPE, array.shape()), bytemuck::cast_slice(values))
    }
}

impl<T: Element, S: Data<Elem = T>, D: Dimension> From<ArrayBase<S, D>> for Array {
    fn from(array: ArrayBase<S, D>) -> Self {
        Self::from(&array)
    }
}

impl<T: Element> From<&[T]> for Array {
    fn from(values: &[T]) -> Self {
        Self::from_bytes(TensorType::new(T::DTYPE, [values.len()]), bytemuck::cast_slice(values))
    }
}

impl<T: Element> From<Vec<T>> for Array {
    fn from(values: Vec<T>) -> Self {
        Self::from(values.as_slice())
    }
}

impl<T: Element, const N: usize> From<[T; N]> for Array {
    fn from(values: [T; N]) -> Self {
        Self::from(values.as_slice())
    }
}

impl<T: Element> From<T> for Array {
    fn from(value: T) -> Self {
        Self::from_bytes(TensorType::new(T::DTYPE, []), bytemuck::bytes_of(&value))
    }
}

impl From<&Array> for Array {
    fn from(array: &Array) -> Self {
        array.clone()
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        with_element!(self.dtype(), T => match self.view::<T>() {
            Ok(view) => fmt::Display::fmt(&view, f),
            Err(error) => write!(f, "<{error}>"),
        })
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {self}", self.ty)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_16_bit_float_widens_as_it_does_alone() {
        let bits = || 0..=u16::MAX;
        let brain = Array::from(bits().map(bf16::from_bits).collect::<Vec<_>>());
        let ieee = Array::from(bits().map(f16::from_bits).collect::<Vec<_>>());
        for narrow in [brain, ieee, Array::from([f16::ONE; 3]), Array::from([bf16::ONE; 0])] {
            let (wide, alone) = (narrow.cast(DType::F32).to_vec::<f32>(), narrow.to_vec::<f32>());
            assert_eq!(wide.len(), alone.len());
            let same =
                |(a, b): (&f32, &f32)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
            assert!(wide.iter().zip(&alone).all(same));
        }
    }
}
