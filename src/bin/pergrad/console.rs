//! The terminal: messages, the library's warnings and progress, with all of it escaped.
//!
//! With `PERGRAD_MESSAGES=json`, each is a line of JSON instead, for a program that runs the command.

use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressState, ProgressStyle};
use pergrad::Printable;
use serde_json::json;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::fmt::format::FmtSpan;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::stages;

/// How often progress gets a line of its own where there is no terminal to draw a bar on.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// How often a program is told of progress.
const JSON_INTERVAL: Duration = Duration::from_millis(100);

static BAR: LazyLock<ProgressBar> = LazyLock::new(ProgressBar::hidden);
static IS_JSON: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("PERGRAD_MESSAGES").is_some_and(|format| format == "json"));

/// Shows the library's notices and warnings, and with `verbose` its timings too.
pub fn start(verbose: u8) {
    let levels = [LevelFilter::OFF, LevelFilter::INFO, LevelFilter::DEBUG, LevelFilter::TRACE];
    let timings = tracing_subscriber::fmt::layer()
        .with_span_events(FmtSpan::CLOSE)
        .with_writer(|| Escaped(io::stderr()))
        .with_filter(filter_fn(|metadata| !is_for_users(metadata)))
        .with_filter(levels[usize::from(verbose.min(3))]);
    let messages = Messages.with_filter(filter_fn(is_for_users).with_max_level_hint(Level::INFO));
    tracing_subscriber::registry().with(timings).with(messages).with(stages::layer()).init();
}

fn is_for_users(metadata: &tracing::Metadata<'_>) -> bool {
    metadata.is_event() && *metadata.level() <= Level::INFO
}

struct Messages;

impl<S: Subscriber> Layer<S> for Messages {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let kind = (*event.metadata().level() <= Level::WARN).then_some("warning");
        event.record(&mut |field: &Field, message: &dyn fmt::Debug| {
            if field.name() == "message" {
                say(kind, format_args!("{message:?}"));
            }
        });
    }
}

/// Writes a line. Unlike `eprintln!`, it does not panic if nobody is listening.
pub fn tell(line: fmt::Arguments<'_>) {
    say(None, line);
}

pub fn tell_error(error: impl fmt::Display) {
    say(Some("error"), format_args!("{error}"));
}

fn say(kind: Option<&str>, text: fmt::Arguments<'_>) {
    if *IS_JSON {
        let text = Printable(&text.to_string()).to_string();
        return send(&json!({ "kind": kind.unwrap_or("notice"), "text": text }));
    }
    let line = match kind {
        Some(kind) => format!("{kind}: {text}\n"),
        None => format!("{text}\n"),
    };
    // In one write, so that the lines of a cluster's processes do not mix.
    let _ = BAR.suspend(|| Escaped(io::stderr()).write_all(line.as_bytes()));
}

fn send(message: &serde_json::Value) {
    // The program that wanted the results is gone. A job is as safe from this as from a kill.
    if io::stderr().write_all(format!("{message}\n").as_bytes()).is_err() {
        std::process::exit(1);
    }
}

fn send_progress(done: usize, total: usize, text: &str) {
    static SENT: Mutex<Option<Instant>> = Mutex::new(None);
    let mut sent = SENT.lock().unwrap_or_else(PoisonError::into_inner);
    if done == total || sent.is_none_or(|sent| sent.elapsed() > JSON_INTERVAL) {
        send(&json!({ "kind": "progress", "done": done, "total": total, "text": text }));
        *sent = Some(Instant::now());
    }
}

/// A stream on which no name or label from a file can steer the terminal.
pub struct Escaped<Stream>(pub Stream);

impl<Stream: Write> Write for Escaped<Stream> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let text = Printable(&String::from_utf8_lossy(bytes)).to_string();
        self.0.write_all(text.as_bytes())?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

pub fn show_progress(done: usize, total: usize) {
    let note = stages::innermost().map(|doing| format!("{doing}, "));
    show_progress_with(done, total, note.unwrap_or_default());
}

/// `note` goes before the rate and the time left.
pub fn show_progress_with(done: usize, total: usize, note: String) {
    static LOGGED: Mutex<Option<Instant>> = Mutex::new(None);
    let is_new = BAR.length() != Some(total as u64) || BAR.position() > done as u64;
    BAR.set_length(total as u64);
    BAR.set_position(done as u64);
    BAR.set_message(note);
    if is_new {
        let status = |state: &ProgressState, out: &mut dyn fmt::Write| {
            let _ = out.write_str(&status(state.per_sec(), state.eta()));
        };
        let style =
            ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len}, {msg}{status}");
        BAR.set_style(style.expect("the template is valid").with_key("status", status));
        if !*IS_JSON {
            BAR.set_draw_target(ProgressDrawTarget::stderr());
        }
        BAR.reset_eta();
    }
    if *IS_JSON {
        let is_timed = BAR.per_sec() > 0.0 && !is_new;
        let status = if is_timed { status(BAR.per_sec(), BAR.eta()) } else { String::new() };
        let text = format!("{}{status}", BAR.message());
        return send_progress(done, total, text.trim_end_matches(", "));
    }
    let mut logged = LOGGED.lock().unwrap_or_else(PoisonError::into_inner);
    if logged.get_or_insert_with(Instant::now).elapsed() > LOG_INTERVAL
        && !io::stderr().is_terminal()
    {
        let status = status(BAR.per_sec(), BAR.eta());
        tell(format_args!("{done} of {total} done, {}{status}", BAR.message()));
        *logged = Some(Instant::now());
    }
}

/// Progress with no rate and no time left. Where there is no terminal, a milestone gets a line.
pub fn show_untimed_progress(done: usize, total: usize, is_milestone: bool) {
    if *IS_JSON {
        return send_progress(done, total, "");
    }
    if BAR.length().is_none() {
        BAR.set_length(total as u64);
        let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len}");
        BAR.set_style(style.expect("the template is valid"));
        BAR.set_draw_target(ProgressDrawTarget::stderr());
    }
    BAR.set_position(done as u64);
    if is_milestone && !io::stderr().is_terminal() {
        tell(format_args!("{done} of {total} done"));
    }
}

fn status(rate: f64, left: Duration) -> String {
    let decimals = if rate < 10.0 { 2 } else { 0 };
    format!("{rate:.decimals$} a second, {} left", HumanDuration(left))
}

pub fn end_progress() {
    BAR.finish_and_clear();
}
