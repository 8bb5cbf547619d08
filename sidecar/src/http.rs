//! The HTTP client's trust and proxies, for whatever is sent or fetched.

use std::sync::Arc;

use anyhow::{Context, Result};
use ureq::config::ConfigBuilder;
use ureq::http::Uri;
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};
use ureq::typestate::AgentScope;

fn roots() -> Result<RootCerts> {
    let named = std::env::var_os("SSL_CERT_FILE")
        .map(|file| std::fs::read(file).context("cannot read SSL_CERT_FILE"))
        .transpose()?;
    let system = || {
        ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"]
            .iter()
            .find_map(|file| std::fs::read(file).ok())
    };
    let pem = named.or_else(system).unwrap_or_default();
    let found: Vec<_> = parse_pem(&pem)
        .filter_map(|item| if let Ok(PemItem::Certificate(certificate)) = item { Some(certificate) } else { None })
        .collect();
    Ok(if found.is_empty() { RootCerts::WebPki } else { found.into() })
}

/// No status is an error to it, and no proxy stands before this machine.
pub fn client_for(uri: &Uri) -> Result<ConfigBuilder<AgentScope>> {
    #[allow(deprecated, reason = "the other provider adds post-quantum key exchange, and minutes to each build")]
    let tls = TlsConfig::builder()
        .root_certs(roots()?)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = ureq::Agent::config_builder().tls_config(tls.build()).http_status_as_error(false);
    let is_local = uri.host().is_some_and(|host| host == "localhost" || host.starts_with("127.") || host == "[::1]");
    Ok(if is_local { config.proxy(None) } else { config })
}
