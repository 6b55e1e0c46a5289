//! The environment variables of `huggingface_hub`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

const DEFAULT_TIMEOUT_SECONDS: f64 = 10.0;

/// A longer timeout is as good as none, and could overflow a clock.
const MAX_TIMEOUT_SECONDS: f64 = 1e7;

#[derive(Clone)]
pub(super) struct Settings {
    /// With no slash at the end.
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    /// The longest wait for an answer about a file, and for more of a download.
    pub lookup_timeout: Duration,
    pub download_timeout: Duration,
}

impl Settings {
    pub fn read(variable: impl Fn(&str) -> Option<OsString>) -> Self {
        let first = |names: &[&str]| {
            names.iter().find_map(|name| variable(name).filter(|value| !value.is_empty()))
        };
        let text = |names: &[&str]| Some(first(names)?.to_string_lossy().trim().to_owned());
        let flag = |name| {
            text(&[name])
                .is_some_and(|it| ["1", "on", "yes", "true"].contains(&&*it.to_lowercase()))
        };
        let timeout = |name| {
            let seconds = text(&[name]).and_then(|it| it.parse().ok()).filter(|&it: &f64| it > 0.0);
            Duration::from_secs_f64(
                seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).min(MAX_TIMEOUT_SECONDS),
            )
        };
        let user =
            first(&["HOME"]).map(PathBuf::from).or_else(std::env::home_dir).unwrap_or_default();
        let path = |names: &[&str]| {
            let path = first(names)?;
            let path = Path::new(&path);
            Some(path.strip_prefix("~").map_or(path.to_owned(), |rest| user.join(rest)))
        };

        let caches = path(&["XDG_CACHE_HOME"]).unwrap_or(user.join(".cache"));
        let home = path(&["HF_HOME"]).unwrap_or(caches.join("huggingface"));
        let token = text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(|| {
            let file = path(&["HF_TOKEN_PATH"]).unwrap_or(home.join("token"));
            Some(std::fs::read_to_string(file).ok()?.trim().to_owned())
        });
        let endpoint = text(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co".to_owned());
        Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or(home.join("hub")),
            token: token.filter(|it| !it.is_empty() && !flag("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            offline: flag("HF_HUB_OFFLINE") || flag("TRANSFORMERS_OFFLINE"),
            lookup_timeout: timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
        }
    }
}
