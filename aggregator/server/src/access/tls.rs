//! The certificate with which the server speaks HTTPS.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::watched::{File, Watched};

pub type Certificate = Watched<ServerConfig>;

#[derive(clap::Args)]
#[command(next_help_heading = "HTTPS")]
pub struct TlsArgs {
    /// A PEM file with the server's certificate and its chain. It is read again when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// A PEM file with the certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

impl TlsArgs {
    pub async fn load(self) -> Result<Option<Certificate>> {
        let Some(paths) = self.tls_cert.zip(self.tls_key) else { return Ok(None) };
        let parse = |files: &[File]| configure(&files[0], &files[1]);
        Ok(Some(Watched::new("the certificate", vec![paths.0, paths.1], parse).await?))
    }
}

fn configure(chain: &File, key: &File) -> Result<ServerConfig> {
    let (chain_path, key_path) = (chain.path.display(), key.path.display());
    let chain = CertificateDer::pem_slice_iter(chain.text.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|chain| !chain.is_empty())
        .with_context(|| format!("{chain_path} has no certificate in PEM"))?;
    let key = PrivateKeyDer::from_pem_slice(key.text.as_bytes())
        .ok()
        .with_context(|| format!("{key_path} has no private key in PEM without a passphrase"))?;
    #[allow(deprecated, reason = "the client uses ring too, which needs no CMake")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .with_context(|| format!("cannot use {key_path} as the key of {chain_path}"))
}
