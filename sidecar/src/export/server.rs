//! The requests of Pyroscope's `/ingest` and of OTLP/HTTP. Credentials stay in this file: no message made here has them.

use std::borrow::Cow;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ureq::http::{HeaderValue, Uri};

use super::otlp;
use super::spool::Window;
use crate::core::advice::refuse;
use crate::core::http;

const TIMEOUT: Duration = Duration::from_secs(10);
const TOKEN: &str = "STACKWEAVE_PUSH_TOKEN";
const USER: &str = "STACKWEAVE_PUSH_USER";
const PASSWORD: &str = "STACKWEAVE_PUSH_PASSWORD";

pub enum Outcome {
    Taken,
    /// Sending it again would not help.
    Refused(String),
    /// With how long the server asks us to wait.
    Failed(String, Option<Duration>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Pyroscope,
    Otlp,
}

pub struct Server {
    pub protocol: Protocol,
    agent: ureq::Agent,
    /// Without any credentials.
    pub url: String,
    pub tenant: Option<String>,
    authorization: Option<String>,
    secrets: Vec<String>,
}

/// The value of the header, and each form of the secret in it.
fn credentials(file: Option<&Path>, in_url: Option<&str>) -> Result<(Option<String>, Vec<String>)> {
    let variable =
        |name| std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
    let from_file = file
        .map(|file| {
            std::fs::read_to_string(file).with_context(|| format!("cannot read the credentials in {}", file.display()))
        })
        .transpose()?;
    let from_file = from_file.map(|text| text.trim_start_matches('\u{feff}').trim().to_owned());
    let pair = variable(USER).map(|user| format!("{user}:{}", variable(PASSWORD).unwrap_or_default()));
    let (secret, is_pair) = match (from_file, variable(TOKEN), pair.or(in_url.map(str::to_owned))) {
        (Some(text), ..) => (
            text.strip_prefix("Bearer ").unwrap_or(&text).to_owned(),
            text.contains(':') && !text.starts_with("Bearer "),
        ),
        (_, Some(token), _) => (token, false),
        (.., Some(pair)) => (pair, true),
        _ => return Ok((None, Vec::new())),
    };
    let encoded = BASE64_STANDARD.encode(&secret);
    let header = if is_pair { format!("Basic {encoded}") } else { format!("Bearer {secret}") };
    if secret.is_empty() || secret.contains('\n') || HeaderValue::from_str(&header).is_err() {
        refuse!("the credentials for --push are empty, or not on one line", "give USER:PASSWORD or a token");
    }
    let password =
        secret.split_once(':').map(|(_, password)| password.to_owned()).filter(|password| !password.is_empty());
    Ok((Some(header), [encoded, secret].into_iter().chain(password).collect()))
}

impl Server {
    pub fn new(address: &str, tenant: Option<String>, credentials_file: Option<&Path>) -> Result<Self> {
        let (protocol, address, path) = match address.strip_prefix("otlp+") {
            Some(address) => (Protocol::Otlp, address, otlp::PATH),
            None => (Protocol::Pyroscope, address, "/ingest"),
        };
        let uri = address
            .parse::<Uri>()
            .ok()
            .filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.query().is_none());
        let Some((uri, authority)) = uri.as_ref().and_then(|uri| Some((uri, uri.authority()?.as_str()))) else {
            refuse!(
                "--push takes an http or https URL with no query",
                "write it as in http://localhost:4040, or otlp+http://localhost:4318"
            )
        };
        let (in_url, host) = authority.rsplit_once('@').map_or((None, authority), |(user, host)| (Some(user), host));
        let (authorization, secrets) = credentials(credentials_file, in_url)?;
        if tenant.as_ref().is_some_and(|tenant| HeaderValue::from_str(tenant).is_err()) {
            refuse!("--tenant has a character that no header can hold", "use letters, digits, - and _");
        }
        // A redirect could lead the credentials elsewhere.
        let config = http::client_for(uri)?.timeout_global(Some(TIMEOUT)).max_redirects(0);
        let base = uri.path().trim_end_matches('/').trim_end_matches(path);
        let url = format!("{}://{host}{base}{path}", uri.scheme_str().unwrap_or_default());
        Ok(Self { protocol, agent: config.build().into(), url, tenant, authorization, secrets })
    }

    /// A server may echo what it was sent.
    fn without_secrets(&self, text: &str) -> String {
        let text = self.secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "***"));
        text.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(300).collect()
    }

    pub fn send(&self, window: &Window) -> Outcome {
        let (from, until) = (window.from.to_string(), window.until.to_string());
        let parameters = [
            ("name", window.name.as_str()),
            ("from", &from),
            ("until", &until),
            ("format", "pprof"),
            ("spyName", "stackweave"),
        ];
        let request = self.agent.post(&self.url);
        let (mut request, body) = match self.protocol {
            Protocol::Pyroscope => {
                (request.query_pairs(parameters).content_type("application/octet-stream"), Cow::from(&window.body))
            }
            Protocol::Otlp => match otlp::request(window) {
                Ok(body) => {
                    (request.content_type("application/x-protobuf").header("Content-Encoding", "gzip"), body.into())
                }
                Err(error) => return Outcome::Refused(format!("{error:#}")),
            },
        };
        for (header, value) in [("Authorization", &self.authorization), ("X-Scope-OrgID", &self.tenant)] {
            if let Some(value) = value {
                request = request.header(header, value);
            }
        }
        let mut response = match request.send(&body[..]) {
            Ok(response) if response.status().is_success() && self.protocol == Protocol::Pyroscope => {
                return Outcome::Taken;
            }
            Ok(response) => response,
            Err(error) => return Outcome::Failed(self.without_secrets(&error.to_string()), None),
        };
        let wait = response
            .headers()
            .get("Retry-After")
            .and_then(|seconds| seconds.to_str().ok()?.parse().ok())
            .map(Duration::from_secs);
        let mut body = Vec::new();
        let _ =
            std::io::Read::read_to_end(&mut std::io::Read::take(response.body_mut().as_reader(), 1 << 16), &mut body);
        if response.status().is_success() {
            return otlp::rejection(&body)
                .map_or(Outcome::Taken, |reason| Outcome::Refused(self.without_secrets(&reason)));
        }
        let reason = self.without_secrets(&format!("{}: {}", response.status(), String::from_utf8_lossy(&body)));
        match response.status().as_u16() {
            // Credentials and addresses can be mended, and the window is as good then.
            401 | 403 | 404 | 408 | 429 | 300..=399 | 500.. => Outcome::Failed(reason, wait),
            // Its answer when its own backend is away, too (pkg/ingester/pyroscope/ingest_handler.go).
            422 if self.protocol == Protocol::Pyroscope => Outcome::Failed(reason, wait),
            _ => Outcome::Refused(reason),
        }
    }
}
