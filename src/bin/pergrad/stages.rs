//! Follows the library's `stage` spans, which say what a job of several passes is doing.

use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tracing::field::Field;
use tracing::span::{Attributes, Id};
use tracing::{Level, Subscriber};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

/// Those that have begun and not ended, from the outermost.
static OPEN: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>() -> impl Layer<S> {
    let stages = filter_fn(|metadata| metadata.is_span() && metadata.name() == "stage");
    Stages.with_filter(stages.with_max_level_hint(Level::INFO))
}

pub fn innermost() -> Option<String> {
    open().last().cloned()
}

fn open() -> MutexGuard<'static, Vec<String>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Stages;

impl<S: Subscriber> Layer<S> for Stages {
    fn on_new_span(&self, span: &Attributes<'_>, _: &Id, _: Context<'_, S>) {
        span.record(&mut |_: &Field, doing: &dyn fmt::Debug| open().push(format!("{doing:?}")));
    }

    fn on_close(&self, _: Id, _: Context<'_, S>) {
        open().pop();
    }
}
