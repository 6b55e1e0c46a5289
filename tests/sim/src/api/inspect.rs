//! What tests can ask the simulator beyond the CUDA API. All of it is about the calling thread.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::thread::LocalKey;

use crate::counters::{Counters, account};
use crate::error::Error;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    static REPORT: RefCell<CString> = RefCell::default();
}

pub fn remember(error: &Error) {
    keep(&LAST_ERROR, Some(&error.message));
}

/// Stores any new text for the thread, and returns a pointer to what is stored.
fn keep(slot: &'static LocalKey<RefCell<CString>>, text: Option<&str>) -> *const c_char {
    let kept = slot.try_with(|slot| {
        if let Some(text) = text {
            slot.replace(CString::new(text).unwrap_or_default());
        }
        slot.borrow().as_ptr()
    });
    kept.unwrap_or(c"".as_ptr())
}

/// The message of the last call that failed. It is valid until the next one does.
#[unsafe(no_mangle)]
extern "C" fn pergrad_sim_last_error() -> *const c_char {
    keep(&LAST_ERROR, None)
}

/// One total by name, or `u64::MAX` if there is no such counter.
#[unsafe(no_mangle)]
unsafe extern "C" fn pergrad_sim_counter(name: *const c_char) -> u64 {
    if name.is_null() {
        return u64::MAX;
    }
    // SAFETY: the caller passes a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    let mut totals = account().lock().totals();
    totals.find(|(known, _)| known.as_bytes() == name).map_or(u64::MAX, |(_, value)| value)
}

/// All totals and the latest launches, as JSON. It is valid until the next call.
#[unsafe(no_mangle)]
extern "C" fn pergrad_sim_report() -> *const c_char {
    keep(&REPORT, Some(&account().lock().to_json()))
}

#[unsafe(no_mangle)]
extern "C" fn pergrad_sim_reset() {
    *account().lock() = Counters::default();
}
