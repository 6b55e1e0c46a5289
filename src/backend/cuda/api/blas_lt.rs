//! Matrix products with an epilogue, by cuBLASLt.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;

use cudarc::cublaslt::sys::{
    self, cublasComputeType_t as Compute, cublasLtEpilogue_t as Epilogue,
    cublasLtHandle_t as Handle, cublasLtMatmulAlgo_t as Algorithm,
    cublasLtMatmulDesc_t as Descriptor, cublasLtMatmulDescAttributes_t as Attribute,
    cublasLtMatmulHeuristicResult_t as Heuristic, cublasLtMatmulPreference_t as Preference,
    cublasLtMatmulPreferenceAttributes_t as PreferenceAttribute, cublasLtMatrixLayout_t as Layout,
    cublasStatus_t, cudaDataType_t as DataType,
};

use super::blas_status::check;
use super::component::CUBLAS;
use super::library::{Status, functions};
use super::product::alpha_and_beta;
use super::{Allocation, Device, Operand, Product, Stream};
use crate::array::DType;
use crate::error::Result;
use crate::plan::{ALIGNMENT, Region};

functions! {
    cublasStatus_t;
    cublasLtCreate(*mut Handle);
    cublasLtDestroy(Handle);
    cublasLtMatmulDescCreate(*mut Descriptor, Compute, DataType);
    cublasLtMatmulDescDestroy(Descriptor);
    cublasLtMatmulDescSetAttribute(Descriptor, Attribute, *const c_void, usize);
    cublasLtMatrixLayoutCreate(*mut Layout, DataType, u64, u64, i64);
    cublasLtMatrixLayoutDestroy(Layout);
    cublasLtMatmulPreferenceCreate(*mut Preference);
    cublasLtMatmulPreferenceDestroy(Preference);
    cublasLtMatmulPreferenceSetAttribute(Preference, PreferenceAttribute, *const c_void, usize);
    cublasLtMatmulAlgoGetHeuristic(
        Handle, Descriptor, Layout, Layout, Layout, Layout, Preference, i32, *mut Heuristic, *mut i32
    );
    cublasLtMatmul(
        Handle, Descriptor, *const c_void, *const c_void, Layout, *const c_void, Layout,
        *const c_void, *const c_void, Layout, *mut c_void, Layout,
        *const Algorithm, *mut c_void, usize, sys::cudaStream_t
    );
}

/// cuBLAS links to cuBLASLt, so to look through it finds the version that it was made for.
fn library() -> Result<&'static Functions> {
    static LIBRARY: OnceLock<Result<Functions>> = OnceLock::new();
    LIBRARY.get_or_init(|| CUBLAS.load(Functions::of)).as_ref().map_err(Clone::clone)
}

/// What the address of a bias, and the address and rows of a preactivation, are multiples of.
pub const EPILOGUE_ALIGNMENT: usize = 16;

/// `c = gelu(a b + addend + bias)`, with each part optional and of `c`'s type.
#[derive(Clone, Debug)]
pub struct FusedProduct {
    /// A batch of one. Its `accumulate` is not read.
    pub product: Product<Region>,
    /// Never transposed. It may be `c` itself.
    pub addend: Option<Operand<Region>>,
    pub bias: Option<Region>,
    pub gelu: bool,
    /// Where the argument of the GELU is stored. Never transposed.
    pub preactivation: Option<Operand<Region>>,
}

impl FusedProduct {
    /// The matrices that cuBLASLt calls A, B, C and D, with their rows and columns as we see them.
    ///
    /// It is column-major and sees each transposed, so it is asked for `cᵀ = bᵀ aᵀ`.
    fn matrices(&self) -> [(Operand<Region>, [i32; 2]); 4] {
        let Product { m, n, k, a, b, c, .. } = self.product;
        [(b, [k, n]), (a, [m, k]), (self.addend.unwrap_or(c), [m, n]), (c, [m, n])]
    }

    fn epilogue(&self) -> Epilogue {
        match (self.bias.is_some(), self.gelu, self.preactivation.is_some()) {
            (false, false, _) => Epilogue::CUBLASLT_EPILOGUE_DEFAULT,
            (true, false, _) => Epilogue::CUBLASLT_EPILOGUE_BIAS,
            (false, true, false) => Epilogue::CUBLASLT_EPILOGUE_GELU,
            (true, true, false) => Epilogue::CUBLASLT_EPILOGUE_GELU_BIAS,
            (false, true, true) => Epilogue::CUBLASLT_EPILOGUE_GELU_AUX,
            (true, true, true) => Epilogue::CUBLASLT_EPILOGUE_GELU_AUX_BIAS,
        }
    }
}

/// A product as cuBLASLt describes it, and the algorithm that every run of it takes.
pub struct Prepared {
    fused: FusedProduct,
    descriptor: Owned<Descriptor>,
    layouts: [Owned<Layout>; 4],
    algorithm: Algorithm,
}

// SAFETY: descriptors are plain host memory, which any one thread may use at a time.
unsafe impl Send for Prepared {}

/// A descriptor, and the function that frees it.
struct Owned<T: Copy>(T, unsafe extern "C" fn(T) -> Status);

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this owns the descriptor.
        unsafe { (self.1)(self.0) };
    }
}

/// A cuBLASLt handle that queues its work on one stream.
pub struct BlasLt {
    device: &'static Device,
    library: &'static Functions,
    handle: Handle,
    stream: sys::cudaStream_t,
    workspace: u64,
    workspace_bytes: usize,
}

impl BlasLt {
    /// Fails unless the library is installed.
    pub(super) fn load() -> Result<()> {
        library().map(drop)
    }

    /// The handle must be dropped before the stream and the workspace, which no other stream uses.
    pub(super) fn new(stream: &Stream, workspace: &Allocation) -> Result<Self> {
        let (device, library) = (stream.device, library()?);
        let mut handle = ptr::null_mut();
        let _exclusive = device.exclusive()?;
        // SAFETY: the context is current, and the pointer is to a live handle.
        check("start", unsafe { (library.cublasLtCreate)(&mut handle) })?;
        Ok(Self {
            device,
            library,
            handle,
            stream: stream.handle.cast(),
            workspace: workspace.address,
            workspace_bytes: workspace.bytes,
        })
    }

    /// Chooses an algorithm, if there is one, for buffers at any multiples of [`ALIGNMENT`].
    pub fn prepare(&self, fused: FusedProduct) -> Result<Option<Prepared>> {
        let descriptor = self.describe(&fused)?;
        // The heuristic judges these addresses by their alignment, and never follows them.
        let dtype = fused.product.c.dtype;
        self.set_epilogue_addresses(&descriptor, &fused, |start| {
            least_aligned_address(start, dtype)
        })?;
        let [a, b, c, d] = fused.matrices().map(|(matrix, shape)| self.layout(matrix, shape));
        let layouts = [a?, b?, c?, d?];
        let preference = self.preference(&fused)?;

        // It holds a status, which may be one that the binding's enum lacks.
        let mut best = MaybeUninit::<Heuristic>::zeroed();
        let mut found = 0;
        let [a, b, c, d] = layouts.each_ref().map(|layout| layout.0);
        let _exclusive = self.device.exclusive()?;
        // SAFETY: the descriptors are alive, and there is room for the one result that is asked for.
        #[rustfmt::skip]
        let status = unsafe {
            (self.library.cublasLtMatmulAlgoGetHeuristic)(
                self.handle, descriptor.0, a, b, c, d, preference.0, 1, best.as_mut_ptr(), &mut found,
            )
        };
        // Versions differ in the status that they give for types or an epilogue that they lack.
        if status.result().is_err() || found == 0 {
            tracing::debug!(?status, "cuBLASLt has no algorithm, so an epilogue is its own kernel");
            return Ok(None);
        }
        // SAFETY: the algorithm is plain integers, which cuBLASLt has written.
        let algorithm = unsafe { (&raw const (*best.as_ptr()).algo).read() };
        Ok(Some(Prepared { fused, descriptor, layouts, algorithm }))
    }

    /// Queues a product. A matrix outside its allocation faults the device.
    pub fn multiply(&self, prepared: &Prepared, address: impl Fn(Region) -> u64) -> Result<()> {
        let Prepared { fused, descriptor, layouts, algorithm } = prepared;
        let &Product { m, n, k, a: Operand { dtype, .. }, .. } = &fused.product;
        let [alpha, beta] = alpha_and_beta(dtype, fused.addend.is_some());
        self.set_epilogue_addresses(descriptor, fused, &address)?;
        let [a, b, c, d] = fused.matrices().map(|(matrix, _)| address(matrix.start) as *mut c_void);

        self.device.bind()?;
        // SAFETY: the scales have the compute type. They and the descriptors are read at once.
        #[rustfmt::skip]
        let status = unsafe {
            (self.library.cublasLtMatmul)(
                self.handle, descriptor.0,
                alpha, a, layouts[0].0, b, layouts[1].0,
                beta, c, layouts[2].0, d, layouts[3].0,
                algorithm, self.workspace as *mut c_void, self.workspace_bytes, self.stream,
            )
        };
        check(&format!("multiply {dtype}[{m}, {k}] by {dtype}[{k}, {n}]"), status)
    }

    fn describe(&self, fused: &FusedProduct) -> Result<Owned<Descriptor>> {
        let Product { a, b, tf32, .. } = fused.product;
        let compute = match a.dtype {
            DType::F64 => Compute::CUBLAS_COMPUTE_64F,
            DType::F32 if tf32 => Compute::CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => Compute::CUBLAS_COMPUTE_32F,
        };
        let scales = data_type(a.dtype.widened());
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a live descriptor.
        check(DESCRIBE, unsafe {
            (self.library.cublasLtMatmulDescCreate)(&mut raw, compute, scales)
        })?;
        let descriptor = Owned(raw, self.library.cublasLtMatmulDescDestroy);
        self.set(&descriptor, Attribute::CUBLASLT_MATMUL_DESC_TRANSA, b.operation())?;
        self.set(&descriptor, Attribute::CUBLASLT_MATMUL_DESC_TRANSB, a.operation())?;
        self.set(&descriptor, Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE, fused.epilogue())?;
        if let Some(Operand { leading, .. }) = fused.preactivation {
            let attribute = Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD;
            self.set(&descriptor, attribute, i64::from(leading))?;
        }
        Ok(descriptor)
    }

    /// Unlike those of the matrices, these are part of the descriptor.
    fn set_epilogue_addresses(
        &self,
        descriptor: &Owned<Descriptor>,
        fused: &FusedProduct,
        address: impl Fn(Region) -> u64,
    ) -> Result<()> {
        if let Some(bias) = fused.bias {
            self.set(descriptor, Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, address(bias))?;
        }
        if let Some(Operand { start, .. }) = fused.preactivation {
            let attribute = Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER;
            self.set(descriptor, attribute, address(start))?;
        }
        Ok(())
    }

    fn set<T>(&self, descriptor: &Owned<Descriptor>, name: Attribute, value: T) -> Result<()> {
        let set = self.library.cublasLtMatmulDescSetAttribute;
        let value = ptr::from_ref(&value);
        // SAFETY: the value has that size, which cuBLASLt checks against the attribute's.
        check(DESCRIBE, unsafe { set(descriptor.0, name, value.cast(), size_of::<T>()) })
    }

    fn layout(&self, matrix: Operand<Region>, [rows, columns]: [i32; 2]) -> Result<Owned<Layout>> {
        let [lines, len] = if matrix.transposed { [columns, rows] } else { [rows, columns] };
        let create = self.library.cublasLtMatrixLayoutCreate;
        let dtype = data_type(matrix.dtype);
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a live descriptor.
        let status =
            unsafe { create(&mut raw, dtype, len as u64, lines as u64, matrix.leading.into()) };
        check(DESCRIBE, status)?;
        Ok(Owned(raw, self.library.cublasLtMatrixLayoutDestroy))
    }

    fn preference(&self, fused: &FusedProduct) -> Result<Owned<Preference>> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a live descriptor.
        check(DESCRIBE, unsafe { (self.library.cublasLtMatmulPreferenceCreate)(&mut raw) })?;
        let preference = Owned(raw, self.library.cublasLtMatmulPreferenceDestroy);
        let bytes = self.workspace_bytes as u64;
        self.prefer(
            &preference,
            PreferenceAttribute::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            bytes,
        )?;
        // The other schemes add the parts of a split product in the result's type, perhaps 16 bits.
        let scheme = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        self.prefer(
            &preference,
            PreferenceAttribute::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
            scheme,
        )?;

        let names = [
            PreferenceAttribute::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            PreferenceAttribute::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            PreferenceAttribute::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            PreferenceAttribute::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ];
        for (name, (matrix, _)) in names.into_iter().zip(fused.matrices()) {
            let row_bytes = matrix.leading as u64 * matrix.dtype.size() as u64;
            let bits =
                least_aligned_address(matrix.start, matrix.dtype) | row_bytes | ALIGNMENT as u64;
            self.prefer(&preference, name, 1u32 << bits.trailing_zeros())?;
        }
        Ok(preference)
    }

    fn prefer<T>(
        &self,
        preference: &Owned<Preference>,
        name: PreferenceAttribute,
        value: T,
    ) -> Result<()> {
        let set = self.library.cublasLtMatmulPreferenceSetAttribute;
        let value = ptr::from_ref(&value);
        // SAFETY: the value has that size, which cuBLASLt checks against the attribute's.
        check(DESCRIBE, unsafe { set(preference.0, name, value.cast(), size_of::<T>()) })
    }
}

impl Drop for BlasLt {
    fn drop(&mut self) {
        if let Ok(_exclusive) = self.device.exclusive() {
            // SAFETY: this owns the handle.
            unsafe { (self.library.cublasLtDestroy)(self.handle) };
        }
    }
}

const DESCRIBE: &str = "describe a product";

/// Where a region would be, if its buffer were no better aligned than it must be.
fn least_aligned_address(region: Region, dtype: DType) -> u64 {
    (ALIGNMENT + region.offset * dtype.size() % ALIGNMENT) as u64
}

fn data_type(dtype: DType) -> DataType {
    match dtype {
        DType::F32 => DataType::CUDA_R_32F,
        DType::F64 => DataType::CUDA_R_64F,
        DType::BF16 => DataType::CUDA_R_16BF,
        DType::F16 => DataType::CUDA_R_16F,
        _ => unreachable!("plans multiply only floats"),
    }
}
