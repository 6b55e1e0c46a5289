//! What a cuBLASLt operation and its layouts ask for, and the combinations that are forbidden.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::descriptors::{self as attribute, Attribute, Descriptor, LAYOUTS, OPERATIONS};
use crate::api::products::{element_type, leading_dimension, plan, transposes};
use crate::device;
use crate::error::{Result, ensure, fail};
use crate::gemm::{Activation, Arithmetic, Epilogue, Matrices, Spacing};
use crate::ptx::Type;
use crate::sync::Handle;

/// The leading dimension and batch stride of an auxiliary matrix are multiples of this.
const AUX_MULTIPLE: u64 = 8;

pub struct Problem {
    pub a: Matrices,
    pub b: Matrices,
    pub c: Matrices,
    pub d: Matrices,
    pub batch: usize,
    compute: u32,
    pub scalar_type: Type,
    pub arithmetic: Arithmetic,
    pub epilogue: Epilogue,
}

impl Problem {
    /// The arrays are for A, B, C and D.
    pub fn new(operation: Handle, layouts: [Handle; 4], addresses: [u64; 4]) -> Result<Self> {
        let operation = OPERATIONS.snapshot(operation)?;
        let setting = |attribute| operation.get(attribute) as u32;
        ensure!(
            setting(attribute::POINTER_MODE) == 0,
            NotSupported,
            "only host pointers to alpha and beta are simulated"
        );
        ensure!(setting(attribute::TRANSPOSE_C) == 0, NotSupported, "C cannot be transposed");
        let operand = |index: usize, name, operation| {
            let layout = LAYOUTS.snapshot(layouts[index])?;
            matrices(name, &layout, addresses[index], transposes(operation, name)?)
        };
        let (a, a_count) = operand(0, "A", setting(attribute::TRANSPOSE_A))?;
        let (b, b_count) = operand(1, "B", setting(attribute::TRANSPOSE_B))?;
        let (c, c_count) = operand(2, "C", 0)?;
        let (d, batch) = operand(3, "D", 0)?;

        let counts = [a_count, b_count, c_count, batch];
        ensure!(counts == [batch; 4], InvalidValue, "the batch counts {counts:?} differ");
        let shapes = [a, b, c, d].map(|matrices| matrices.shape());
        let ((m, k), n) = (a.shape(), b.shape().1);
        let agrees = shapes == [(m, k), (k, n), (m, n), (m, n)];
        ensure!(agrees, InvalidValue, "the shapes {shapes:?} of A, B, C and D do not agree");
        let is_alike = (c.element, c.transposed) == (d.element, d.transposed);
        ensure!(is_alike, NotSupported, "C and D differ in type or order");

        let compute = setting(attribute::COMPUTE_TYPE);
        let (scalar_type, arithmetic) = plan(compute, 0, [a.element, b.element, d.element])?;
        let scale = element_type(setting(attribute::SCALE_TYPE), "alpha and beta")?;
        ensure!(scale == scalar_type, NotSupported, "the scale type must be {scalar_type:?}");
        let epilogue = epilogue(&operation, &d)?;
        Ok(Self { a, b, c, d, batch, compute, scalar_type, arithmetic, epilogue })
    }

    /// A, B, C, D, the bias and the auxiliary matrix.
    pub fn matrices(&self) -> [Option<Matrices>; 6] {
        let Self { a, b, c, d, epilogue, .. } = *self;
        [Some(a), Some(b), Some(c), Some(d), epilogue.bias, epilogue.aux]
    }

    /// A hash of everything but addresses.
    pub fn fingerprint(&self) -> u64 {
        let layouts = self.matrices().map(|matrices| Some(Matrices { address: 0, ..matrices? }));
        let mut hasher = DefaultHasher::new();
        (layouts, self.batch, self.compute, self.epilogue.activation).hash(&mut hasher);
        hasher.finish()
    }
}

/// The matrices of a layout, and how many there are.
fn matrices(
    name: &'static str,
    layout: &Descriptor,
    address: u64,
    transposed: bool,
) -> Result<(Matrices, usize)> {
    let sizes =
        [attribute::ROWS, attribute::COLUMNS, attribute::BATCH_COUNT].map(|size| layout.get(size));
    let fits = sizes.iter().all(|&size| i32::try_from(size).is_ok());
    ensure!(fits, NotSupported, "the rows, columns and batch count {sizes:?} of {name} exceed i32");
    let [rows, columns, count] = sizes.map(|size| size as usize);
    // A row-major matrix is the transpose of a column-major one.
    let (rows, columns, transposed) = match layout.get(attribute::ORDER) {
        0 => (rows, columns, transposed),
        1 => (columns, rows, !transposed),
        order => fail!(NotSupported, "the order {order} of {name} is not simulated"),
    };
    let element = element_type(layout.get(attribute::DATA_TYPE) as u32, name)?;
    let leading = leading_dimension(layout.get(attribute::LEADING) as i64, rows, name)?;
    let spacing = Spacing::Stride(layout.get(attribute::BATCH_STRIDE) as i64);
    Ok((Matrices { name, address, element, rows, columns, leading, spacing, transposed }, count))
}

fn epilogue(operation: &Descriptor, d: &Matrices) -> Result<Epilogue> {
    // `cublasLtEpilogue_t`
    let (has_bias, activation, has_aux) = match operation.get(attribute::EPILOGUE) {
        1 => return Ok(Epilogue::default()),
        2 => (false, Activation::Relu, false),
        4 => (true, Activation::Identity, false),
        6 => (true, Activation::Relu, false),
        32 => (false, Activation::Gelu, false),
        36 => (true, Activation::Gelu, false),
        160 => (false, Activation::Gelu, true),
        164 => (true, Activation::Gelu, true),
        other => fail!(NotSupported, "the epilogue {other} is not simulated"),
    };
    ensure!(device::settings()?.has_epilogues, NotSupported, "PERGRAD_SIM_EPILOGUES is 0");
    ensure!(!d.transposed, NotSupported, "an epilogue needs a column-major D");
    let bias = if has_bias { Some(bias(operation, d)?) } else { None };
    let aux = if has_aux { Some(aux(operation, d)?) } else { None };
    Ok(Epilogue { bias, activation, aux })
}

fn bias(operation: &Descriptor, d: &Matrices) -> Result<Matrices> {
    require_type_of_d(operation, attribute::BIAS_TYPE, "bias", d)?;
    let spacing = Spacing::Stride(operation.get(attribute::BIAS_BATCH_STRIDE) as i64);
    let address = operation.get(attribute::BIAS_POINTER);
    Ok(Matrices { spacing, ..Matrices::column("bias", address, d.element, d.rows) })
}

fn aux(operation: &Descriptor, d: &Matrices) -> Result<Matrices> {
    let name = "aux";
    require_type_of_d(operation, attribute::AUX_TYPE, name, d)?;
    let leading = operation.get(attribute::AUX_LEADING);
    let stride = operation.get(attribute::AUX_BATCH_STRIDE);
    ensure!(
        leading.is_multiple_of(AUX_MULTIPLE) && stride.is_multiple_of(AUX_MULTIPLE),
        InvalidValue,
        "the leading dimension {leading} and batch stride {stride} of {name} must be multiples of \
         {AUX_MULTIPLE}"
    );
    Ok(Matrices {
        name,
        address: operation.get(attribute::AUX_POINTER),
        leading: leading_dimension(leading as i64, d.rows, name)?,
        spacing: Spacing::Stride(stride as i64),
        ..*d
    })
}

fn require_type_of_d(
    operation: &Descriptor,
    attribute: Attribute,
    name: &str,
    d: &Matrices,
) -> Result {
    let (data_type, expected) = (operation.get(attribute) as u32, d.element);
    let is_same = data_type == attribute::SAME_AS_D || element_type(data_type, name)? == expected;
    ensure!(is_same, InvalidValue, "{name} must have the type of D, which is {expected:?}");
    Ok(())
}
