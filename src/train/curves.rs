//! The page of a training run.

use super::{Guarantee, Metrics};
use crate::extract::Settings;
use crate::html::axis::Axis;
use crate::html::charts;
use crate::html::frame::{document, file_name};
use crate::html::sorted::Sorted;
use crate::html::text::{breakable, count, escape, number, short};

/// A longer curve is drawn as the means of this many stretches.
const POINTS: usize = 400;

type Measure = fn(&Metrics) -> Option<f64>;

const CURVES: [(&str, &str, Measure); 5] = [
    ("Training loss", "loss", |step| step.loss),
    ("Evaluation loss", "loss", |step| step.eval_loss),
    ("Privacy spent", "epsilon", |step| step.epsilon),
    ("Gradient norm, before clipping", "norm", |step| step.gradient_norm),
    ("Learning rate", "rate", |step| Some(step.learning_rate)),
];

pub(super) fn page(steps: &[Metrics], settings: &Settings, privacy: Option<Guarantee>) -> String {
    // The page may be passed on, so it has no path of this machine.
    let mut settings = settings.without(&["parameters"]);
    for key in ["model", "data", "labels"] {
        settings.set_if(key, settings.get(key).map(file_name));
    }
    let named = |key| breakable(&escape(settings.get(key).unwrap_or_default()));
    let mut body = format!(
        r#"<header><h1>Training</h1><ul class="facts"><li>model <b>{}</b></li><li>data <b>{}</b></li></ul></header>"#,
        named("model"),
        named("data")
    );
    body += &figures(steps, privacy);
    let across = Axis::linear(0.0, steps.last().map_or(1, |last| last.step) as f64);
    for (title, name, measure) in CURVES {
        let points =
            Vec::from_iter(steps.iter().filter_map(|it| Some((it.step as f64, measure(it)?))));
        if points.is_empty() {
            continue;
        }
        let points = Vec::from_iter(points.chunks(points.len().div_ceil(POINTS)).map(mean));
        let values = Sorted::new(points.iter().map(|point| point.1).collect());
        let up = Axis::linear(values.quantile(0.0), values.quantile(1.0));
        let chart = charts::curve(&points, (across, "step"), (up, name));
        body += &format!("\n<section><h2>{title}</h2>{chart}</section>");
    }
    body += "\n<footer><details><summary>Settings</summary><dl>";
    for (key, value) in settings.pairs() {
        body += &format!("<dt>{}</dt><dd>{}</dd>", escape(key), escape(value));
    }
    document("Training", &(body + "</dl></details></footer>"))
}

fn figures(steps: &[Metrics], privacy: Option<Guarantee>) -> String {
    let last = steps.last().cloned().unwrap_or_default();
    let mut figures = vec![(count(last.step), "steps".to_owned())];
    if let Some(loss) = last.loss {
        figures.push((number(loss), "loss of the last batch".to_owned()));
    }
    if let Some(loss) = last.eval_loss {
        figures.push((number(loss), "final evaluation loss".to_owned()));
    }
    if let Some(Guarantee { epsilon, delta, noise, .. }) = privacy {
        figures.push((number(epsilon), format!("epsilon, at delta {}", short(delta))));
        figures.push((number(noise), "noise multiplier".to_owned()));
    }
    let items = figures.iter().map(|(value, name)| format!("<li><b>{value}</b>{name}</li>"));
    format!(r#"<ul class="figures">{}</ul>"#, String::from_iter(items))
}

fn mean(points: &[(f64, f64)]) -> (f64, f64) {
    let len = points.len() as f64;
    points.iter().fold((0.0, 0.0), |(x, y), point| (x + point.0 / len, y + point.1 / len))
}
