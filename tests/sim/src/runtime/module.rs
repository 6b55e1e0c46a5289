//! Loaded modules, their kernels, and the limits that a launch must respect.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use crate::device;
use crate::error::{Result, ensure, error};
use crate::machine::program::{Kernel, Program};
use crate::memory::Owner;
use crate::sync::{Handle, Lock, Table};

pub static MODULES: Table<Module> = Table::new("module");
pub static FUNCTIONS: Table<Function> = Table::new("function");

pub struct Module {
    pub owner: Owner,
    pub program: Arc<Program>,
    is_loaded: AtomicBool,
    /// By kernel.
    functions: Lock<BTreeMap<usize, Handle>>,
}

impl Module {
    pub fn load(owner: Owner, source: &str) -> Result<Handle> {
        let program = Arc::new(crate::decode::load(owner, source)?);
        Ok(MODULES.insert(Self {
            owner,
            program,
            is_loaded: true.into(),
            functions: Lock::default(),
        }))
    }

    pub fn unload(&self) {
        self.is_loaded.store(false, Ordering::Relaxed);
        FUNCTIONS.remove_where(|function| std::ptr::eq(&*function.module, self));
    }

    pub fn is_loaded(&self) -> bool {
        self.is_loaded.load(Ordering::Relaxed)
    }

    pub fn function(self: &Arc<Self>, name: &str) -> Result<Handle> {
        let kernels = &self.program.kernels;
        let index = kernels.iter().position(|kernel| *kernel.name == *name);
        let index = index.ok_or_else(|| error!(NotFound, "the module has no kernel `{name}`"))?;
        let dynamic_shared_limit =
            (device::DEFAULT_SHARED_BYTES - kernels[index].static_shared_bytes).into();
        let create =
            || FUNCTIONS.insert(Function { module: self.clone(), index, dynamic_shared_limit });
        Ok(*self.functions.lock().entry(index).or_insert_with(create))
    }
}

pub struct Function {
    pub module: Arc<Module>,
    pub index: usize,
    pub dynamic_shared_limit: AtomicU32,
}

impl Function {
    pub fn kernel(&self) -> &Kernel {
        &self.module.program.kernels[self.index]
    }

    pub fn code(&self) -> &crate::machine::program::Function {
        &self.module.program.functions[self.kernel().function]
    }

    pub fn check_limits(
        &self,
        grid: [u32; 3],
        block: [u32; 3],
        dynamic_shared_bytes: u32,
    ) -> Result {
        for (what, size, limit) in
            [("grid", grid, device::MAX_GRID), ("block", block, device::MAX_BLOCK)]
        {
            let fits = (0..3).all(|axis| (1..=limit[axis]).contains(&size[axis]));
            ensure!(
                fits,
                InvalidValue,
                "a {what} of {size:?} is not between [1, 1, 1] and {limit:?}"
            );
        }
        let (threads, limit) = (block.iter().product::<u32>(), self.kernel().max_threads);
        ensure!(
            threads <= limit,
            InvalidValue,
            "a block of {threads} threads exceeds the limit of {limit}"
        );
        if let Some(required) = self.kernel().required_threads {
            ensure!(
                block == required,
                InvalidValue,
                "the block is {block:?} but must be {required:?}"
            );
        }
        let limit = self.dynamic_shared_limit.load(Ordering::Relaxed);
        ensure!(
            dynamic_shared_bytes <= limit,
            InvalidValue,
            "{dynamic_shared_bytes} bytes of dynamic shared memory exceed the limit of {limit}"
        );
        Ok(())
    }
}
