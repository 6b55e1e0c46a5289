//! Reads the simulated GPU's counters. `docs/simulator.md` lists them.

use std::ffi::{CStr, CString, c_char};

use libloading::Library;

/// The counters of the calling thread.
pub struct Counters {
    reset: unsafe extern "C" fn(),
    counter: unsafe extern "C" fn(*const c_char) -> u64,
    report: unsafe extern "C" fn() -> *const c_char,
    _library: Library,
}

impl Counters {
    /// Fails unless the process runs under `scripts/simulate`.
    pub fn open() -> Result<Self, String> {
        // SAFETY: loading a CUDA driver has no preconditions, and these are the types with which the
        // simulator defines the symbols. The library outlives the pointers.
        let open = || unsafe {
            let library = Library::new("libcuda.so.1")?;
            let reset = *library.get("pergrad_sim_reset")?;
            let counter = *library.get("pergrad_sim_counter")?;
            let report = *library.get("pergrad_sim_report")?;
            Ok::<_, libloading::Error>(Self { reset, counter, report, _library: library })
        };
        open().map_err(|cause| {
            format!("counting needs the simulator: use scripts/simulate ({cause})")
        })
    }

    /// Sets every counter to zero.
    pub fn reset(&self) {
        // SAFETY: it takes no arguments, and its library is still loaded.
        unsafe { (self.reset)() }
    }

    /// The counter of this name. Panics if there is none.
    pub fn get(&self, name: &str) -> u64 {
        let text = CString::new(name).expect("a counter's name has no NUL");
        // SAFETY: the argument is a C string that outlives the call.
        let value = unsafe { (self.counter)(text.as_ptr()) };
        assert_ne!(value, u64::MAX, "the simulator has no counter `{name}`");
        value
    }

    /// Every total, and the counts of each of the latest kernels, as JSON.
    pub fn report(&self) -> String {
        // SAFETY: it returns a C string that lasts until this thread's next report.
        unsafe { CStr::from_ptr((self.report)()) }.to_string_lossy().into_owned()
    }
}
