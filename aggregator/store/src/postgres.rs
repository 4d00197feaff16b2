//! Works out how to reach PostgreSQL: with which TLS, and whether through a pooler.

use std::net::IpAddr;

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::Url;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use sqlx::{ConnectOptions, Connection, Executor, Row};
use tokio::time::timeout;

use super::pool::CONNECT_LIMIT;

const URL_ADVICE: &str = "--database-url must be postgres://USER:PASSWORD@HOST:PORT/DATABASE, \
                          with any of @ / ? # % in the password percent-encoded";
const TLS_ADVICE: &str = "Covey verifies a database's certificate and name. If its authority is a \
    private one, add ?sslrootcert=FILE to --database-url, and sslmode=verify-ca too if the \
    certificate has another name. On a network that you trust, ?sslmode=disable does without TLS";
/// The SQLSTATE with which PgBouncer refuses a connection.
const PROTOCOL_VIOLATION: &str = "08P01";

pub struct Address {
    pub options: PgConnectOptions,
    /// Without the password.
    pub name: String,
    /// The operator has said that statements cannot stay prepared.
    is_uncached: bool,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        let url = Url::parse(text).context(URL_ADVICE)?;
        // A password with one of those characters spills over into the parts that messages show.
        let spills = [Some(url.path()), url.query(), url.fragment()].into_iter().flatten();
        let is_whole = !spills.collect::<String>().contains('@');
        ensure!(is_whole && ["postgres", "postgresql"].contains(&url.scheme()), URL_ADVICE);
        let options = PgConnectOptions::from_url(&url).map_err(|error| anyhow!("{error}"));
        // PgBouncer refuses that parameter, and no column holds a float.
        let options = options.context("--database-url")?.extra_float_digits(None);
        let (host, port) = (options.get_host(), options.get_port());
        let name = format!("the database at {host}:{port}{}", url.path());
        let is_uncached = parameter(&url, &["statement-cache-capacity"]).is_some_and(|n| n == "0");
        Ok(Self { options: with_tls(options, &url)?, name, is_uncached })
    }

    /// Connects once, because a pool would only say that it timed out, and not why.
    ///
    /// PostgreSQL takes any setting that a client names as it connects. A pooler shares its
    /// sessions, so it has to refuse such a setting or to drop it.
    pub async fn has_pooler(&self) -> Result<bool> {
        let probe = async {
            let mut connection =
                match self.options.clone().options([("covey.direct", "on")]).connect().await {
                    Err(sqlx::Error::Database(error))
                        if error.code().is_some_and(|code| code == PROTOCOL_VIOLATION) =>
                    {
                        self.options.connect().await?
                    }
                    connected => connected?,
                };
            let row = connection.fetch_one("SELECT current_setting('covey.direct', true)").await?;
            connection.close().await?;
            Ok(self.is_uncached || row.try_get::<Option<&str>, _>(0)? != Some("on"))
        };
        timeout(CONNECT_LIMIT, probe).await.context("it does not answer")?.map_err(explain)
    }
}

fn explain(error: sqlx::Error) -> anyhow::Error {
    let is_tls = match &error {
        sqlx::Error::Io(io) => io.get_ref().is_some_and(|cause| cause.is::<rustls::Error>()),
        other => matches!(other, sqlx::Error::Tls(_)),
    };
    if is_tls { anyhow!("{error}. {TLS_ADVICE}") } else { anyhow!("{error}") }
}

/// The last value under any of its names, as sqlx reads it.
fn parameter(url: &Url, names: &[&str]) -> Option<String> {
    url.query_pairs().filter(|(name, _)| names.contains(&&**name)).last().map(|pair| pair.1.into())
}

/// sqlx alone would send the password to whoever answers, even when it is given an authority.
fn with_tls(mut options: PgConnectOptions, url: &Url) -> Result<PgConnectOptions> {
    let setting = |names, variable| {
        parameter(url, names).or(std::env::var(variable).ok()).filter(|value| !value.is_empty())
    };
    let mode = setting(&["sslmode", "ssl-mode"], "PGSSLMODE").map(|mode| mode.parse());
    let mode = mode.transpose().map_err(|error| anyhow!("PGSSLMODE: {error}"))?;
    let usual_root = std::env::home_dir().map(|home| home.join(".postgresql/root.crt"));
    let root = setting(&["sslrootcert", "ssl-root-cert", "ssl-ca"], "PGSSLROOTCERT");
    let usual_root = usual_root.filter(|file| root.is_none() && file.exists());
    if let Some(file) = &usual_root {
        options = options.ssl_root_cert(file);
    } else if root.as_deref() == Some("system") {
        // This is libpq's word for the system's authorities, which sqlx always trusts.
        options = options.ssl_root_cert_from_pem(Vec::new());
    }
    let is_here = (options.get_socket().is_some() || is_this_machine(options.get_host()))
        && setting(&["hostaddr"], "PGHOSTADDR").is_none_or(|address| is_this_machine(&address));
    Ok(options.ssl_mode(match mode {
        None if is_here && root.is_none() => PgSslMode::Prefer,
        None => PgSslMode::VerifyFull,
        // libpq checks only the authority here, but it trusts no other. With the system's
        // trusted too, anyone who has a public certificate would pass unless the name counts.
        Some(PgSslMode::Require) if root.is_some() || usual_root.is_some() => PgSslMode::VerifyFull,
        Some(mode) => mode,
    }))
}

fn is_this_machine(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.starts_with('/')
        || host.eq_ignore_ascii_case("localhost")
        || address.is_ok_and(|address| address.to_canonical().is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_machine_or_the_url_waives_verification() {
        for (rest, mode) in [
            ("db.example/covey", "VerifyFull"),
            ("10.0.0.5/covey", "VerifyFull"),
            ("localhost.example/covey", "VerifyFull"),
            ("localhost/covey?host=db.example", "VerifyFull"),
            ("localhost/covey?hostaddr=10.0.0.5", "VerifyFull"),
            ("localhost/covey?sslrootcert=ca.pem", "VerifyFull"),
            ("db.example/covey?sslmode=require&ssl-ca=ca.pem", "VerifyFull"),
            ("db.example/covey?sslmode=verify-ca&sslrootcert=ca.pem", "VerifyCa"),
            ("db.example/covey?ssl-mode=disable", "Disable"),
            ("LocalHost/covey", "Prefer"),
            ("127.0.0.2/covey", "Prefer"),
            ("[::1]/covey", "Prefer"),
            ("%2Frun%2Fpostgresql/covey", "Prefer"),
        ] {
            let Address { options, .. } = Address::parse(&format!("postgres://{rest}")).unwrap();
            assert_eq!(format!("{:?}", options.get_ssl_mode()), mode, "{rest}");
        }
    }
}
