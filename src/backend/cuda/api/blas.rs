//! Matrix products by cuBLAS.

use std::ffi::c_void;
use std::ptr;
use std::sync::OnceLock;

use cudarc::cublas::sys::{
    self, cublasComputeType_t as Compute, cublasGemmAlgo_t as Algorithm, cublasHandle_t as Handle,
    cublasOperation_t as Operation, cublasStatus_t, cudaDataType_t as DataType,
};

use super::blas_lt::BlasLt;
use super::blas_status::check;
use super::component::CUBLAS;
use super::library::functions;
use super::product::{Operand, Product, alpha_and_beta};
use super::{Allocation, Device, Stream};
use crate::array::DType;
use crate::error::Result;

functions! {
    cublasStatus_t;
    cublasCreate_v2(*mut Handle);
    cublasDestroy_v2(Handle);
    cublasSetStream_v2(Handle, sys::cudaStream_t);
    cublasSetWorkspace_v2(Handle, *mut c_void, usize);
    cublasSetMathMode(Handle, sys::cublasMath_t);
    cublasGemmEx(
        Handle, Operation, Operation, i32, i32, i32,
        *const c_void, *const c_void, DataType, i32, *const c_void, DataType, i32,
        *const c_void, *mut c_void, DataType, i32, Compute, Algorithm
    );
    cublasGemmBatchedEx(
        Handle, Operation, Operation, i32, i32, i32,
        *const c_void, *const *const c_void, DataType, i32, *const *const c_void, DataType, i32,
        *const c_void, *const *mut c_void, DataType, i32, i32, Compute, Algorithm
    );
    cublasGemmStridedBatchedEx(
        Handle, Operation, Operation, i32, i32, i32,
        *const c_void, *const c_void, DataType, i32, i64, *const c_void, DataType, i32, i64,
        *const c_void, *mut c_void, DataType, i32, i64, i32, Compute, Algorithm
    );
}

fn library() -> Result<&'static Functions> {
    static LIBRARY: OnceLock<Result<Functions>> = OnceLock::new();
    LIBRARY.get_or_init(|| CUBLAS.load(Functions::of)).as_ref().map_err(Clone::clone)
}

/// A cuBLAS handle that queues its work on one stream.
pub struct Blas {
    device: &'static Device,
    library: &'static Functions,
    handle: Handle,
    /// It shares the workspace, so is declared, and dropped, before it.
    pub lt: BlasLt,
    /// Left to itself, cuBLAS would allocate during graph capture.
    workspace: Allocation,
}

// SAFETY: a handle may be used from any thread, by one at a time.
unsafe impl Send for Blas {}

impl Blas {
    /// Fails unless the library is installed.
    pub(super) fn load() -> Result<()> {
        library()?;
        BlasLt::load()
    }

    /// The handle must be dropped before the stream.
    pub fn new(stream: &Stream) -> Result<Self> {
        let (device, library) = (stream.device, library()?);
        // The sizes that NVIDIA recommends for Hopper and later, and for the rest.
        let bytes = if device.properties.architecture >= 90 { 32 << 20 } else { 4 << 20 };
        let workspace = Allocation::new(device, bytes, "cuBLAS's workspace")?;
        let lt = BlasLt::new(stream, &workspace)?;

        let mut handle = ptr::null_mut();
        let exclusive = device.exclusive()?;
        // SAFETY: the context is current, and the pointer is to a live handle.
        let status = unsafe { (library.cublasCreate_v2)(&mut handle) };
        drop(exclusive);
        let advice = CUBLAS.advice(device.driver.major);
        check("start", status).map_err(|error| {
            let hint = "if the GPU is not full, cuBLAS may not suit the driver:";
            error.help(format_args!("{hint}\n      {advice}"))
        })?;
        let blas = Self { device, library, handle, lt, workspace };

        let workspace = blas.workspace.address as *mut c_void;
        // Without this, cuBLAS may add the parts of a split 16-bit product in 16 bits.
        let mode = sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the stream and the workspace outlive the handle.
        unsafe {
            // Setting the stream resets the workspace, so it comes first.
            check("take a stream", (library.cublasSetStream_v2)(handle, stream.handle.cast()))?;
            check("take a workspace", (library.cublasSetWorkspace_v2)(handle, workspace, bytes))?;
            check("set its precision", (library.cublasSetMathMode)(handle, mode))?;
        }
        Ok(blas)
    }

    /// Queues a product. A matrix outside its allocation faults the device.
    pub fn multiply<A: Copy>(
        &self,
        product: &Product<A>,
        address: impl Fn(A) -> u64,
    ) -> Result<()> {
        let &Product { batch, is_listed, m, n, k, a, b, c, accumulate, tf32 } = product;
        let [alpha, beta] = alpha_and_beta(a.dtype, accumulate);
        let compute = match a.dtype {
            DType::F64 => Compute::CUBLAS_COMPUTE_64F,
            DType::F32 if tf32 => Compute::CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => Compute::CUBLAS_COMPUTE_32F,
        };
        let algorithm = Algorithm::CUBLAS_GEMM_DEFAULT;
        let start = |operand: Operand<A>| address(operand.start) as *mut c_void;

        self.device.bind()?;
        // cuBLAS is column-major and sees each matrix transposed, so it is asked for `cᵀ = bᵀ aᵀ`.
        // SAFETY: the scales are the only host memory, have the compute type, and are read at once.
        #[rustfmt::skip]
        let status = unsafe {
            match batch {
                _ if is_listed => (self.library.cublasGemmBatchedEx)(
                    self.handle, b.operation(), a.operation(), n, m, k,
                    alpha,
                    start(b).cast(), data_type(b.dtype), b.leading,
                    start(a).cast(), data_type(a.dtype), a.leading,
                    beta,
                    start(c).cast(), data_type(c.dtype), c.leading,
                    batch, compute, algorithm,
                ),
                // The plain call has the widest choice of kernels, such as those that split `k`.
                1 => (self.library.cublasGemmEx)(
                    self.handle, b.operation(), a.operation(), n, m, k,
                    alpha,
                    start(b), data_type(b.dtype), b.leading,
                    start(a), data_type(a.dtype), a.leading,
                    beta,
                    start(c), data_type(c.dtype), c.leading,
                    compute, algorithm,
                ),
                _ => (self.library.cublasGemmStridedBatchedEx)(
                    self.handle, b.operation(), a.operation(), n, m, k,
                    alpha,
                    start(b), data_type(b.dtype), b.leading, b.batch_stride,
                    start(a), data_type(a.dtype), a.leading, a.batch_stride,
                    beta,
                    start(c), data_type(c.dtype), c.leading, c.batch_stride,
                    batch, compute, algorithm,
                ),
            }
        };
        check(
            &format!("multiply {0}[{batch}, {m}, {k}] by {0}[{batch}, {k}, {n}]", a.dtype),
            status,
        )
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        if let Ok(_exclusive) = self.device.exclusive() {
            // SAFETY: this owns the handle.
            unsafe { (self.library.cublasDestroy_v2)(self.handle) };
        }
    }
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
