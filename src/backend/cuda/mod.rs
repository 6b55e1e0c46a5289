//! The CUDA back end.
//!
//! [`lower`] turns a plan into [`commands`], with [`rows`] generating the kernels of row programs
//! and [`batch`] joining their launches. None of them touches a GPU.
//!
//! [`executable`] has [`placement`] find the buffers, and [`segment`] load the commands. The first
//! run captures each segment as a graph, which later runs replay.

mod api;
mod batch;
mod cache;
mod commands;
mod executable;
mod kernels;
mod limits;
mod lower;
mod lowering;
mod placement;
mod resident;
mod resources;
mod rows;
mod segment;
mod source;
mod staging;
mod status;
#[cfg(test)]
mod tests;

use std::slice;
use std::sync::{Arc, Weak};

use self::api::{Nccl, Properties};
use self::executable::Loaded;
pub(crate) use self::limits::Limits;
pub(crate) use self::resident::GpuBytes;
use self::resident::Memory;
pub(crate) use self::resources::Cuda;
use super::collective::{Member, ProcessGroup};
use super::{Backend, Data, Executable, Outcome, Resident};
use crate::array::{Array, Recycler, TensorType};
use crate::error::Result;
use crate::plan::Plan;
use crate::primitive::Rates;

/// The name, memory and architecture of each GPU, or why none can be used.
pub(crate) fn descriptions() -> Result<Vec<String>> {
    api::load_libraries()?;
    Ok(Properties::all()?.iter().map(ToString::to_string).collect())
}

/// Whether this machine has no NVIDIA driver or no GPU, so that nothing is amiss if none is used.
pub(crate) fn is_absent() -> bool {
    api::is_absent()
}

/// The number of kernels and cuBLAS calls for each of a plan's steps. It needs no GPU or driver.
pub(crate) fn launches(plan: &Plan, limits: Limits) -> Result<Vec<usize>> {
    Ok(lower::lower(plan, limits, false)?.steps.iter().map(|step| step.launches).collect())
}

impl Backend for Cuda {
    fn add_variable(&mut self, bytes: &[u8]) -> Result<()> {
        self.ensure_healthy()?;
        let variable = self.allocate(bytes.len(), "a variable")?;
        self.watch(self.stream.write(variable.address, bytes))?;
        self.variables.push(variable);
        Ok(())
    }

    fn replace_variable(&mut self, index: usize, bytes: &[u8]) -> Result<()> {
        self.add_variable(bytes)?;
        self.variables.swap_remove(index);
        Ok(())
    }

    fn read_variable(&self, index: usize, bytes: &mut [u8]) -> Result<()> {
        self.ensure_healthy()?;
        assert_eq!(bytes.len(), self.variables[index].bytes);
        self.watch(self.stream.read(self.variables[index].address, bytes))
    }

    fn write_variable(&mut self, index: usize, data: Data<'_>) -> Result<()> {
        self.ensure_healthy()?;
        self.write(self.variables[index].address, data, self.variables[index].bytes)
    }

    fn copy_variables(
        &mut self,
        variables: &[(usize, &TensorType)],
        spares: Vec<Resident>,
    ) -> Result<Vec<Resident>> {
        self.ensure_healthy()?;
        let mut spares = spares.into_iter();
        let mut copies = Vec::new();
        for (_, ty) in variables {
            if let Some(Resident::Gpu(spare)) = spares.next()
                && !spare.is_shared()
            {
                copies.push(spare);
                continue;
            }
            let allocation = self.allocate(ty.bytes(), "a copy of a variable")?;
            copies.push(GpuBytes::new(&Memory::new(allocation, Weak::new()), 0));
        }
        let queued = variables.iter().zip(&copies).try_for_each(|(&(index, ty), copy)| {
            self.stream.copy(copy.address(), self.variables[index].address, ty.bytes())
        });
        self.watch(queued.and(self.stream.synchronize()))?;
        Ok(copies.into_iter().map(Resident::Gpu).collect())
    }

    fn write_variable_at(&mut self, index: usize, offset: usize, bytes: &[u8]) -> Result<()> {
        self.ensure_healthy()?;
        assert!(offset + bytes.len() <= self.variables[index].bytes);
        self.write(self.variables[index].address + offset as u64, Data::Host(bytes), bytes.len())
    }

    fn truncate(&mut self, count: usize) -> Result<()> {
        self.variables.truncate(count);
        self.release_arena();
        Ok(())
    }

    fn upload(&mut self, ty: &TensorType, data: Data<'_>) -> Result<Resident> {
        self.ensure_healthy()?;
        let memory = Memory::new(self.allocate(ty.bytes(), "an uploaded array")?, Weak::new());
        self.write(memory.address(), data, ty.bytes())?;
        Ok(Resident::Gpu(GpuBytes::new(&memory, 0)))
    }

    fn download(&mut self, ty: &TensorType, data: Data<'_>) -> Result<Array> {
        self.ensure_healthy()?;
        let Data::Gpu(source) = data else { unreachable!("it is on this store's device") };
        let slot = source.slot();
        let unshared = Recycler::default();
        let recycler = slot.as_ref().map_or(&unshared, |slot| &slot.downloads);
        let mut array = Array::recycled(slice::from_ref(ty), recycler, |_| {})?.remove(0);
        self.staging.reserve(&self.stream, [ty.bytes()].into_iter())?;
        let fetched = self.staging.fetch(&self.stream, vec![(source.address(), array.bytes_mut())]);
        self.watch(fetched).map(|()| array)
    }

    fn free_memory(&self) -> Option<usize> {
        self.stream.device.free_memory().ok()
    }

    fn rates(&self) -> Rates {
        self.limits.rates()
    }

    fn gpu(&self) -> Option<Limits> {
        Some(self.limits)
    }

    fn join(&mut self, group: &ProcessGroup) -> Result<()> {
        // SAFETY: the member is dropped before the stream.
        let nccl = unsafe { Nccl::new(&self.stream, group) }?;
        self.member = Some(Member::new(group.rank(), nccl));
        Ok(())
    }

    fn member(&mut self) -> Option<&mut Member> {
        self.member.as_mut()
    }

    fn load(&mut self, plan: Arc<Plan>) -> Result<Executable> {
        let _span = tracing::debug_span!("cuda_load", steps = plan.steps.len()).entered();
        self.ensure_healthy()?;
        Ok(Box::new(Loaded::new(self, plan)?))
    }

    fn run(&mut self, executable: &mut Executable, inputs: &[Data<'_>]) -> Result<Outcome> {
        let _span = tracing::debug_span!("cuda_run").entered();
        self.ensure_healthy()?;
        loaded(executable).run(self, inputs)
    }

    fn run_resident(
        &mut self,
        executable: &mut Executable,
        inputs: &[Data<'_>],
    ) -> Result<Outcome<Resident>> {
        let _span = tracing::debug_span!("cuda_run").entered();
        self.ensure_healthy()?;
        loaded(executable).run_resident(self, inputs)
    }
}

fn loaded(executable: &mut Executable) -> &mut Loaded {
    executable.downcast_mut().expect("this back end loaded it")
}
