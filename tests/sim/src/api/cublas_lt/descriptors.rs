//! cuBLASLt's three kinds of descriptor, each of which is a set of numbered attributes.

use std::collections::BTreeMap;

use crate::api::cublas::entry;
use crate::api::{Out, Status};
use crate::error::{Result, ensure, error};
use crate::sync::{Handle, Lock, Table};

#[derive(Clone, Copy)]
pub struct Attribute {
    number: u32,
    bytes: usize,
    default: u64,
}

const fn narrow(number: u32, default: u32) -> Attribute {
    Attribute { number, bytes: 4, default: default as u64 }
}

const fn wide(number: u32, default: u64) -> Attribute {
    Attribute { number, bytes: 8, default }
}

/// The data type of a bias or an auxiliary matrix until it is set.
pub const SAME_AS_D: u32 = u32::MAX;

// `cublasLtMatmulDescAttributes_t`
pub const COMPUTE_TYPE: Attribute = narrow(0, 0);
pub const SCALE_TYPE: Attribute = narrow(1, 0);
pub const POINTER_MODE: Attribute = narrow(2, 0);
pub const TRANSPOSE_A: Attribute = narrow(3, 0);
pub const TRANSPOSE_B: Attribute = narrow(4, 0);
pub const TRANSPOSE_C: Attribute = narrow(5, 0);
pub const EPILOGUE: Attribute = narrow(7, 1);
pub const BIAS_POINTER: Attribute = wide(8, 0);
pub const BIAS_BATCH_STRIDE: Attribute = wide(10, 0);
pub const AUX_POINTER: Attribute = wide(11, 0);
pub const AUX_LEADING: Attribute = wide(12, 0);
pub const AUX_BATCH_STRIDE: Attribute = wide(13, 0);
const SM_COUNT_TARGET: Attribute = narrow(15, 0);
pub const AUX_TYPE: Attribute = narrow(22, SAME_AS_D);
pub const BIAS_TYPE: Attribute = narrow(26, SAME_AS_D);

// `cublasLtMatrixLayoutAttribute_t`
pub const DATA_TYPE: Attribute = narrow(0, 0);
pub const ORDER: Attribute = narrow(1, 0);
pub const ROWS: Attribute = wide(2, 0);
pub const COLUMNS: Attribute = wide(3, 0);
pub const LEADING: Attribute = wide(4, 0);
pub const BATCH_COUNT: Attribute = narrow(5, 1);
pub const BATCH_STRIDE: Attribute = wide(6, 0);

// `cublasLtMatmulPreferenceAttributes_t`
const SEARCH_MODE: Attribute = narrow(0, 0);
pub const MAX_WORKSPACE_BYTES: Attribute = wide(1, 0);
const REDUCTION_SCHEME_MASK: Attribute = narrow(3, 7);
/// Of A, B, C and D.
pub const MIN_ALIGNMENTS: [Attribute; 4] =
    [narrow(5, 256), narrow(6, 256), narrow(7, 256), narrow(8, 256)];
const MAX_WAVES: Attribute = narrow(9, 0);

pub static OPERATIONS: Descriptors = Descriptors {
    table: Table::new("cuBLASLt operation"),
    attributes: &[
        COMPUTE_TYPE,
        SCALE_TYPE,
        POINTER_MODE,
        TRANSPOSE_A,
        TRANSPOSE_B,
        TRANSPOSE_C,
        EPILOGUE,
        BIAS_POINTER,
        BIAS_BATCH_STRIDE,
        AUX_POINTER,
        AUX_LEADING,
        AUX_BATCH_STRIDE,
        SM_COUNT_TARGET,
        AUX_TYPE,
        BIAS_TYPE,
    ],
};

pub static LAYOUTS: Descriptors = Descriptors {
    table: Table::new("cuBLASLt layout"),
    attributes: &[DATA_TYPE, ORDER, ROWS, COLUMNS, LEADING, BATCH_COUNT, BATCH_STRIDE],
};

pub static PREFERENCES: Descriptors = Descriptors {
    table: Table::new("cuBLASLt preference"),
    attributes: &[
        SEARCH_MODE,
        MAX_WORKSPACE_BYTES,
        REDUCTION_SCHEME_MASK,
        MIN_ALIGNMENTS[0],
        MIN_ALIGNMENTS[1],
        MIN_ALIGNMENTS[2],
        MIN_ALIGNMENTS[3],
        MAX_WAVES,
    ],
};

/// The attributes that have been set, by number.
#[derive(Clone)]
pub struct Descriptor(BTreeMap<u32, u64>);

impl Descriptor {
    pub fn get(&self, attribute: Attribute) -> u64 {
        self.0.get(&attribute.number).copied().unwrap_or(attribute.default)
    }
}

/// The live descriptors of one kind.
pub struct Descriptors {
    table: Table<Lock<Descriptor>>,
    attributes: &'static [Attribute],
}

impl Descriptors {
    pub fn snapshot(&self, handle: Handle) -> Result<Descriptor> {
        Ok(self.table.get(handle)?.lock().clone())
    }

    fn create(&self, values: &[(Attribute, u64)]) -> Handle {
        let values = values.iter().map(|&(attribute, value)| (attribute.number, value));
        self.table.insert(Lock::new(Descriptor(values.collect())))
    }

    fn attribute(&self, number: u32) -> Result<Attribute> {
        let attribute = self.attributes.iter().find(|attribute| attribute.number == number);
        attribute
            .copied()
            .ok_or_else(|| error!(NotSupported, "attribute {number} is not simulated"))
    }

    /// `value` must be null or point to `bytes` bytes.
    unsafe fn set(&self, handle: Handle, number: u32, value: *const u8, bytes: usize) -> Result {
        self.attribute(number)?.require_buffer(value, bytes)?;
        let mut word = [0; 8];
        // SAFETY: the caller's promise; no attribute is longer than the word.
        unsafe { value.copy_to(word.as_mut_ptr(), bytes) };
        self.table.get(handle)?.lock().0.insert(number, u64::from_le_bytes(word));
        Ok(())
    }

    /// `value` must be null or point to `bytes` bytes. With none, only the size is given.
    unsafe fn get(
        &self,
        handle: Handle,
        number: u32,
        value: *mut u8,
        bytes: usize,
        size: Out<usize>,
    ) -> Result {
        let attribute = self.attribute(number)?;
        let word = self.snapshot(handle)?.get(attribute).to_le_bytes();
        if bytes == 0 {
            return size.set(attribute.bytes);
        }
        attribute.require_buffer(value, bytes)?;
        // SAFETY: as in `set`.
        unsafe { value.copy_from(word.as_ptr(), bytes) };
        size.set_if_wanted(bytes);
        Ok(())
    }
}

impl Attribute {
    fn require_buffer(self, buffer: *const u8, bytes: usize) -> Result {
        let Self { number, bytes: size, .. } = self;
        ensure!(!buffer.is_null(), InvalidValue, "the buffer for attribute {number} is null");
        ensure!(bytes == size, InvalidValue, "attribute {number} has {size} bytes, not {bytes}");
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescCreate(handle: Out<Handle>, compute: u32, scale: u32) -> Status {
    let values = [(COMPUTE_TYPE, compute.into()), (SCALE_TYPE, scale.into())];
    entry(|| handle.set(OPERATIONS.create(&values)))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutCreate(
    handle: Out<Handle>,
    data_type: u32,
    rows: u64,
    columns: u64,
    leading: u64,
) -> Status {
    let values =
        [(DATA_TYPE, data_type.into()), (ROWS, rows), (COLUMNS, columns), (LEADING, leading)];
    entry(|| handle.set(LAYOUTS.create(&values)))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulPreferenceCreate(handle: Out<Handle>) -> Status {
    entry(|| handle.set(PREFERENCES.create(&[])))
}

macro_rules! export {
    ($descriptors:ident: $destroy:ident, $set:ident, $get:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $destroy(handle: Handle) -> Status {
            entry(|| $descriptors.table.remove(handle).map(drop))
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $set(
            handle: Handle,
            number: u32,
            value: *const u8,
            bytes: usize,
        ) -> Status {
            // SAFETY: the caller's promise.
            entry(|| unsafe { $descriptors.set(handle, number, value, bytes) })
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $get(
            handle: Handle,
            number: u32,
            value: *mut u8,
            bytes: usize,
            size: Out<usize>,
        ) -> Status {
            // SAFETY: the caller's promise.
            entry(|| unsafe { $descriptors.get(handle, number, value, bytes, size) })
        }
    };
}

export!(OPERATIONS: cublasLtMatmulDescDestroy, cublasLtMatmulDescSetAttribute,
    cublasLtMatmulDescGetAttribute);
export!(LAYOUTS: cublasLtMatrixLayoutDestroy, cublasLtMatrixLayoutSetAttribute,
    cublasLtMatrixLayoutGetAttribute);
export!(PREFERENCES: cublasLtMatmulPreferenceDestroy, cublasLtMatmulPreferenceSetAttribute,
    cublasLtMatmulPreferenceGetAttribute);
