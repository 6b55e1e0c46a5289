//! Streams and events.

use super::{Out, Status, count_synchronization, entry, resolve};
use crate::error::{Code, ensure};
use crate::runtime::context::Context;
use crate::runtime::stream::{Blocking, EVENTS, Event, Record, STREAMS, Stream};
use crate::sync::{Handle, Lock};

const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<Handle>, flags: u32) -> Status {
    entry(|| {
        ensure!(flags <= STREAM_NON_BLOCKING, InvalidValue, "unknown flags {flags:#x}");
        let blocking = if flags == STREAM_NON_BLOCKING { Blocking::No } else { Blocking::Yes };
        stream.set(STREAMS.insert(Stream::new(Context::current()?.owner, blocking)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(
    stream: Out<Handle>,
    flags: u32,
    _priority: i32,
) -> Status {
    cuStreamCreate(stream, flags)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    entry(|| {
        let stream = STREAMS.remove(stream)?;
        if let Some(capture) = stream.active_capture() {
            capture.invalidate();
        }
        stream.end().reach();
        stream.forget_faults();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    entry(|| {
        let (context, stream) = resolve(stream)?;
        count_synchronization();
        stream.synchronize(&context)
    })
}

/// Work only runs when it is waited for, so a query waits: a polling loop must end. It does not
/// wait for another process.
#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: Handle) -> Status {
    let mut is_idle = true;
    let status = entry(|| {
        let (context, stream) = resolve(stream)?;
        stream.forbid_in_capture("synchronising")?;
        is_idle = stream.end().advance(false);
        if is_idle { stream.synchronize(&context) } else { Ok(()) }
    });
    if is_idle { status } else { Code::NotReady as Status }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) -> Status {
    entry(|| {
        ensure!(flags == 0, NotSupported, "external events are not simulated");
        let (context, stream) = resolve(stream)?;
        stream.wait(&context, &*EVENTS.get(event)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<Handle>, flags: u32) -> Status {
    entry(|| {
        let (owner, is_timed) = (Context::current()?.owner, flags & EVENT_DISABLE_TIMING == 0);
        event.set(EVENTS.insert(Event { owner, is_timed, record: Lock::new(Record::Never) }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    entry(|| EVENTS.remove(event).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    entry(|| {
        let (context, stream) = resolve(stream)?;
        stream.record(&context, &*EVENTS.get(event)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> Status {
    entry(|| {
        count_synchronization();
        EVENTS.get(event)?.synchronize(&*Context::current()?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> Status {
    entry(|| EVENTS.get(event)?.synchronize(&*Context::current()?))
}

/// The host's time, which says nothing about a GPU's.
#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) -> Status {
    entry(|| {
        let (start, end) = (EVENTS.get(start)?.time()?, EVENTS.get(end)?.time()?);
        milliseconds.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) -> Status {
    cuEventElapsedTime_v2(milliseconds, start, end)
}
