//! ONNX's element types, and the engine's types that stand for them.

use crate::array::{Array, DType, Scalar, TensorType};
use crate::error::{Result, error};

/// A `TensorProto.DataType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ElementType(pub i32);

impl ElementType {
    pub const FLOAT: Self = Self(1);
    pub const INT8: Self = Self(3);
    pub const INT16: Self = Self(5);

    /// The engine has no narrow signed integers, so those are held as `i32`.
    pub fn dtype(self) -> Result<DType> {
        Ok(match self.0 {
            1 => DType::F32,
            2 => DType::U8,
            3 | 5 | 6 => DType::I32,
            7 => DType::I64,
            9 => DType::Bool,
            10 => DType::F16,
            11 => DType::F64,
            16 => DType::BF16,
            _ => return Err(error!(Format, "the element type {} is not supported", self.name())),
        })
    }

    /// What to list the type as, if the engine has none for it.
    pub fn unsupported(self) -> Option<String> {
        self.dtype().is_err().then(|| format!("the element type {}", self.name()))
    }

    /// The name of a type that is not supported.
    fn name(self) -> String {
        let name = match self.0 {
            4 => "uint16",
            8 => "string",
            12 => "uint32",
            13 => "uint64",
            14 | 15 => "complex",
            17..=20 | 24 => "float8",
            21 | 22 => "int4",
            23 => "float4",
            code => return format!("number {code}"),
        };
        name.to_owned()
    }

    /// The width of a signed integer type that is held in a wider one.
    pub fn narrow_bytes(self) -> Option<usize> {
        match self {
            Self::INT8 => Some(1),
            Self::INT16 => Some(2),
            _ => None,
        }
    }

    /// The bytes of one element in a file.
    pub fn stored_size(self) -> Result<usize> {
        Ok(self.narrow_bytes().unwrap_or(self.dtype()?.size()))
    }
}

/// The types that a model computes in.
#[derive(Clone, Copy, Debug)]
pub struct Precision {
    /// What the file's `float`, `float16` and `bfloat16` become: `F32` or `F64`.
    pub float: DType,
    /// The 16-bit type of matrix products and convolutions, in mixed precision.
    pub products: Option<DType>,
}

impl Precision {
    pub fn for_parameters(dtype: DType) -> Self {
        Self { float: dtype.widened(), products: (dtype != dtype.widened()).then_some(dtype) }
    }

    /// The type that stands for one of the file's.
    pub fn of(self, dtype: DType) -> DType {
        if dtype.is_float() && dtype != DType::F64 { self.float } else { dtype }
    }

    pub fn convert(self, array: Array) -> Array {
        let dtype = self.of(array.dtype());
        if dtype == array.dtype() { array } else { array.cast(dtype) }
    }

    /// The type in which a caller gives or gets one of the file's.
    pub fn outside(self, dtype: DType) -> DType {
        if dtype.is_float() { self.float } else { dtype }
    }
}

/// Little-endian signed integers of `width` bytes, as `i32`.
pub fn widen_integers(ty: TensorType, bytes: &[u8], width: usize) -> Array {
    let value = |bytes: &[u8]| match *bytes {
        [low, high] => i64::from(i16::from_le_bytes([low, high])),
        _ => i64::from(bytes[0] as i8),
    };
    Array::from_scalars(ty, bytes.chunks_exact(width).map(value).map(Scalar::Int))
}
