//! A `covey helper` process, and reports that are sealed with the HPKE library alone.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

use covey_helper::{Credentials, Helper, HelperError, Helpers};
use covey_shared::Digest;
use covey_shared::batch::{
    BatchId, HelperKey, Nonce, PROTOCOL, Part, SealedSeed, SignedTerms, Terms,
};
use covey_shared::secagg::Mask;
use covey_shared::task::HelperSettings;
use covey_shared::vector::{Layout, Sign, Vector, Width};
use covey_store::{Location, Store};
use hpke::aead::AesGcm128;
use hpke::kdf::HkdfSha256;
use hpke::kem::DhP256HkdfSha256;
use hpke::{Deserializable, OpModeS, Serializable};
use rand::RngExt;
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use serde_json::Value;
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};
use tempfile::TempDir;

use crate::support::covey;

pub const TOKEN: &str = "the token of the aggregator";

/// A helper's data, and the store of an aggregator that calls it.
pub struct Site {
    folder: TempDir,
    pub database_url: Option<String>,
    pub store: Store,
}

impl Site {
    pub async fn sqlite() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store =
            Store::open(&Location::folder(&folder.path().join("covey-data"))).await.unwrap();
        Self { folder, database_url: None, store }
    }

    pub async fn postgres() -> Self {
        Self { database_url: Some(new_database().await), ..Self::sqlite().await }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = covey(self.folder.path(), &[&["helper"], args].concat());
        command.env("COVEY_HELPER_TOKEN", TOKEN).env("COVEY_LISTEN", "127.0.0.1:0");
        command.env("COVEY_DATABASE_URL", self.database_url.as_deref().unwrap_or_default());
        command
    }

    /// What it prints, or its error.
    pub fn run(&self, args: &[&str]) -> Result<String, String> {
        outcome(&mut self.command(args))
    }

    /// Its floor is 3 reports, unless `flags` or `COVEY_MIN_REPORTS` say otherwise.
    pub fn start(&self, flags: &[&str]) -> Running {
        self.spawn(self.command(flags).env("COVEY_MIN_REPORTS", "3"))
    }

    pub fn spawn(&self, command: &mut Command) -> Running {
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        command.args(["--json", "--metrics-listen", "127.0.0.1:0", "--log-level", "debug"]);
        let mut child = command.stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let [url, key, metrics] = ["listening", "key", "metrics"].map(|field| {
            let line = lines.next().unwrap_or_else(|| panic!("{}", self.log())).unwrap();
            serde_json::from_str::<Value>(&line).unwrap()[field].as_str().unwrap().to_string()
        });
        Running { child, url, key: key.parse().unwrap(), metrics }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.path("log")).unwrap()
    }

    pub async fn handle(&self, running: &Running) -> Helper {
        self.handle_at(&running.url, running.key, with_token(TOKEN)).await
    }

    pub async fn handle_at(&self, url: &str, key: HelperKey, credentials: Credentials) -> Helper {
        let settings =
            HelperSettings { url: Some(url.into()), key: Some(key), ..Default::default() };
        Helpers::new(&self.store, credentials).of(&settings).await.unwrap()
    }
}

pub fn outcome(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

pub async fn new_database() -> String {
    let advice = "run `node tools/services.mjs cargo test …`, which starts PostgreSQL";
    let url = std::env::var("COVEY_TEST_DATABASE_URL").expect(advice);
    let name = format!("helper_{}", UnwrapErr(SysRng).random::<u64>());
    let mut server = PgConnection::connect(&url).await.unwrap();
    server.execute(AssertSqlSafe(format!("CREATE DATABASE {name}"))).await.unwrap();
    let mut url: reqwest::Url = url.parse().unwrap();
    url.set_path(&name);
    url.into()
}

pub fn with_token(token: &str) -> Credentials {
    Credentials { tokens: Some(token.to_string().into()), authorities: None }
}

pub async fn embedded(store: &Store) -> Helper {
    Helpers::new(store, Credentials::default()).of(&HelperSettings::default()).await.unwrap()
}

/// It is killed when it is dropped.
pub struct Running {
    pub child: Child,
    pub url: String,
    pub key: HelperKey,
    pub metrics: String,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

impl Running {
    /// 0 if there is no such series.
    pub async fn metric(&self, series: &str) -> f64 {
        let reply = http().get(format!("{}/metrics", self.metrics)).send().await.unwrap();
        let text = reply.text().await.unwrap();
        let value = text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.map_or(0.0, |value| value.parse().unwrap())
    }
}

pub fn http() -> reqwest::Client {
    covey_client::platform::http_client(&"http://127.0.0.1".parse().unwrap()).unwrap()
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    for _ in 0..3000 {
        if holds().await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    panic!("waited in vain until {what}");
}

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// Of an exact sum of at least 3 reports.
pub fn terms(helper: &Helper) -> Terms {
    Terms {
        protocol: PROTOCOL,
        batch: BatchId(UnwrapErr(SysRng).random()),
        origin: "https://covey.example.com".into(),
        task: "t".into(),
        helper: helper.key(),
        layout: Layout { width: Width::Bits32, values: 5, totals: 1 },
        bound: 0,
        sigma: 0,
        min_reports: 3,
        max_reports: 200,
        expiry: now() + 3600,
        binding: Digest::of(b"a plan"),
    }
}

/// Two releases of these would differ.
pub fn noised_terms(helper: &Helper) -> Terms {
    Terms { bound: 1 << 20, sigma: 1 << 20, ..terms(helper) }
}

#[derive(Clone)]
pub struct Report {
    pub part: Part,
    masked: Vec<u8>,
}

pub fn seal(signed: &SignedTerms, nonce: Nonce, mut vector: Vector) -> Report {
    let rng = &mut UnwrapErr(SysRng);
    let mask = Mask { key: rng.random::<[u8; 16]>().into(), sign: Sign::Plus };
    vector.segments(1 << 30).for_each(|mut segment| mask.apply(&mut segment));
    let mut text = *mask.key;
    let (point, tag) =
        hpke::single_shot_seal_inout_detached_with_rng::<AesGcm128, HkdfSha256, DhP256HkdfSha256>(
            &OpModeS::Base,
            &Deserializable::from_bytes(&signed.key.0).unwrap(),
            &[b"covey report seed", &signed.terms.digest().0[..]].concat(),
            text.as_mut_slice().into(),
            &nonce.0,
            rng,
        )
        .unwrap();
    let sealed = [&point.to_bytes()[..], &text, &tag.to_bytes()].concat();
    let (sealed, masked) = (SealedSeed(sealed.try_into().unwrap()), vector.into_bytes());
    Report { part: Part::new(nonce, sealed, signed.terms.layout, &masked).unwrap(), masked }
}

/// The report numbered i, from 1, has i in every value and 1 in every total.
pub fn reports(signed: &SignedTerms, count: i64) -> Vec<Report> {
    let layout = signed.terms.layout;
    let vector = |i| Vector::new(layout, std::iter::repeat(i), &vec![1; layout.totals]);
    (1..=count).map(|i| seal(signed, Nonce(UnwrapErr(SysRng).random()), vector(i))).collect()
}

pub fn parts(reports: &[Report]) -> Vec<Part> {
    reports.iter().map(|report| report.part).collect()
}

/// The values and then the totals of the sum that the aggregator ends with.
pub async fn release(
    helper: &Helper,
    terms: &Terms,
    reports: &[Report],
) -> Result<Vec<i64>, HelperError> {
    let mut sum = helper.release(terms, &parts(reports)).await?;
    for report in reports {
        let lanes = terms.layout.unpack(&report.masked);
        sum.segments(1 << 30).for_each(|mut run| run.combine(&lanes[run.offset..], Sign::Plus));
    }
    assert!(sum.ends_with_zeros());
    Ok(sum.values().chain(sum.totals()).collect())
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T, HelperError>, cause: &str) {
    let error = result.err();
    assert!(
        matches!(&error, Some(HelperError::Refused(text)) if text.contains(cause)),
        "{error:?}"
    );
}

#[track_caller]
pub fn assert_away<T>(result: Result<T, HelperError>, cause: &str) {
    let error = result.err();
    assert!(matches!(&error, Some(HelperError::Away(text)) if text.contains(cause)), "{error:?}");
}

#[track_caller]
pub fn assert_fails(result: Result<String, String>, cause: &str) {
    assert!(result.as_ref().is_err_and(|text| text.contains(cause)), "{result:?}");
}

/// The private keys in a table of a SQLite file, as they are written there.
pub async fn secrets(file: &Path, table: &str) -> Vec<String> {
    let options = sqlx::sqlite::SqliteConnectOptions::new().filename(file).read_only(true);
    let mut connection = sqlx::SqliteConnection::connect_with(&options).await.unwrap();
    let select =
        format!("SELECT TRIM(secret) FROM {table} WHERE secret IS NOT NULL ORDER BY rowid");
    let secrets = sqlx::query_scalar(AssertSqlSafe(select)).fetch_all(&mut connection).await;
    connection.close().await.unwrap();
    secrets.unwrap()
}

/// Every byte of a folder's files. Another process reads them, since closing a file here would
/// drop this process's SQLite locks on it.
pub fn contents(folder: &Path) -> String {
    let files = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let output = Command::new("cat").args(files.filter(|path| path.is_file())).output().unwrap();
    String::from_utf8_lossy(&output.stdout).into()
}
