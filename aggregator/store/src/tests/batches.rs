//! The life of a batch. Each report is one-hot, so a sum shows which are in it, and how often.

use std::time::{Instant, SystemTime};

use covey_rounds::{BatchSpec, Declined, TokenSubject};
use covey_shared::batch::{
    Accepts, BatchId, BatchKey, Kind, Nonce, PROTOCOL, Part, SealedSeed, SigningKey, Terms,
};
use covey_shared::evaluation::DedupTag;
use covey_shared::privacy::{DpGuarantee, Mechanism};
use covey_shared::vector::{Layout, Vector, Width};
use covey_shared::wire::Reply;
use futures_util::future::join_all;

use super::*;
use crate::objects::ORPHAN_AGE;
use crate::{BatchState, CohortState, Fixing, NewReport, NewSum, Stored, Unneeded};

on_both!(
    a_report_counts_once_and_is_known_after_its_commit,
    a_batch_takes_no_more_than_its_room_and_nothing_once_expired,
    every_report_that_races_with_closing_is_in_the_sum_or_late,
    a_rejected_report_gives_back_its_room_and_not_its_participation,
    a_lost_vector_costs_only_itself,
    a_subject_keeps_to_its_budget_its_interval_and_one_report_a_batch,
    a_device_evaluates_a_version_once_over_all_batches,
    a_batch_that_fails_before_it_is_fixed_costs_nobody_anything,
    a_restart_fails_batches_and_a_deletion_leaves_no_report,
    retention_and_the_sweep_spare_what_a_batch_needs,
    a_copy_has_the_stored_reports,
);

const LAYOUT: Layout = Layout { width: Width::Bits32, values: 64, totals: 1 };
const NOW: Result<Stored, Declined> = Ok(Stored::Now);
const BEFORE: Result<Stored, Declined> = Ok(Stored::Before);
const LATE: Result<Stored, Declined> = Err(Declined::Late);

fn guarantee(max_participations: u32) -> Option<DpGuarantee> {
    Some(DpGuarantee { mechanism: Mechanism::Helper, cost: 0.5, delta: 1e-6, max_participations })
}

fn evaluation(version: u32) -> Workload {
    let (scoring, binding) = (json!({ "classes": 0, "bins": 0 }), Digest([0; 32]));
    let secure = Task::default().secure;
    let spec =
        json!({ "version": version, "scoring": scoring, "subject": binding, "secure": secure });
    Workload::Evaluate(serde_json::from_value(spec).unwrap())
}

fn days(count: u64) -> SystemTime {
    SystemTime::now() + Duration::from_secs(count * 24 * 60 * 60)
}

/// With a 1 in `lane`, under a nonce of that number.
fn report_as(
    id: BatchId,
    (nonce, lane): (u8, usize),
    subject: Option<&str>,
    dedup_tag: Option<DedupTag>,
) -> NewReport {
    let masked = Vector::new(LAYOUT, (0..).map(|i| i64::from(i == lane)), &[1]).into_bytes();
    let part = Part::new(Nonce([nonce; 16]), SealedSeed([7; _]), LAYOUT, &masked).unwrap();
    let subject = subject.map(|name| TokenSubject(name.into()));
    NewReport::new(id, part, masked.into(), subject, dedup_tag)
}

fn report(id: BatchId, number: u8) -> NewReport {
    report_as(id, (number, number.into()), None, None)
}

fn lanes(vector: &Vector) -> Vec<u8> {
    (0..).zip(vector.values()).flat_map(|(lane, count)| vec![lane; count as usize]).collect()
}

impl Host {
    /// One that trains the latest version, and takes from 2 to 4 reports unless `change` says so.
    async fn open_batch(&self, change: impl FnOnce(&mut BatchSpec)) -> BatchId {
        let (rng, head) = (&mut UnwrapErr(SysRng), self.head().await);
        let key = SigningKey::random(rng);
        let terms = Terms {
            protocol: PROTOCOL,
            batch: BatchId::random(rng),
            origin: "local".into(),
            task: self.task.name().into(),
            helper: key.public(),
            layout: LAYOUT,
            bound: 0,
            sigma: 0,
            min_reports: 2,
            max_reports: 4,
            expiry: days(1).duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs(),
            binding: Digest([0; 32]),
        };
        let base = RoundBase { model: head.model_info(), round: head.round, scale: head.scale };
        let mut spec = BatchSpec {
            signed: key.sign(terms, BatchKey::random(rng).public()),
            workload: Workload::Train(base),
            guarantee: None,
            accepts: Accepts {
                kind: Kind::Training,
                encoding: None,
                newest: head.version,
                plans: vec![Digest([0; 32])],
            },
            plan: Reply::Accepted,
            helper: Default::default(),
            settings: Digest([0; 32]),
        };
        change(&mut spec);
        self.store.add_batch(&self.task, &spec).await.unwrap();
        spec.signed.terms.batch
    }

    async fn upload(&self, id: BatchId, numbers: &[u8]) -> Vec<Result<Stored, Declined>> {
        let reports = Vec::from_iter(numbers.iter().map(|&number| report(id, number)));
        self.store.add_reports(&self.task, id, &reports).await.unwrap()
    }

    async fn upload_as(
        &self,
        id: BatchId,
        number: u8,
        subject: Option<&str>,
        dedup_tag: Option<DedupTag>,
    ) -> Result<Stored, Declined> {
        let report = report_as(id, (number, number.into()), subject, dedup_tag);
        self.store.add_reports(&self.task, id, &[report]).await.unwrap()[0]
    }

    /// Verifies three at a time, and hears each answer twice.
    async fn verify(&self, id: BatchId, bad: &[u8]) {
        for _ in 0..LAYOUT.values {
            let some = self.store.unverified(id, 3).await.unwrap();
            if some.parts.is_empty() {
                return;
            }
            let opens = some.parts.iter().map(|part| !bad.contains(&part.nonce.0[0]));
            let opens = Vec::from_iter(opens);
            for _ in 0..2 {
                self.store.note_verified(&self.task, id, &some, &opens).await.unwrap();
            }
        }
        panic!("verifying does not end");
    }

    /// The reports in the final list, which must be those in the sum.
    async fn fix(&self, id: BatchId) -> Option<Vec<u8>> {
        self.store.close_batch(&self.task, id).await.unwrap();
        self.verify(id, &[]).await;
        let Fixing::Fixed { masked, parts, .. } =
            self.store.fix_batch(&self.task, id).await.unwrap()
        else {
            return None;
        };
        let mut listed = Vec::from_iter(parts.iter().map(|part| part.nonce.0[0]));
        listed.sort();
        assert_eq!(lanes(&masked), listed);
        assert_eq!(Vec::from_iter(masked.totals()), [listed.len() as i64]);
        Some(listed)
    }

    async fn store_sum(&self, id: BatchId) {
        let sum = Sum::Train(Aggregate { sum: vec![1.5, -2.0], ..figures(0) });
        let mut sum = NewSum::new(sum, CohortStats::default());
        self.store.end_batch(&self.task, id, &mut sum).await.unwrap();
    }

    /// Each unfinished batch's state, and its reports: all, unverified and rejected.
    async fn batches(&self) -> Vec<(BatchState, [u32; 3])> {
        let rows = self.store.batches(&self.task).await.unwrap().into_iter();
        rows.map(|row| (row.state, [row.reports, row.unverified, row.rejected])).collect()
    }

    async fn packs(&self) -> Vec<String> {
        let objects = self.store.objects(|_| true).await.unwrap().into_iter();
        objects.filter(|object| object.contains("/reports/")).collect()
    }

    async fn count(&self, table: &str) -> i64 {
        let select = sqlx::query_scalar(AssertSqlSafe(format!("SELECT COUNT(*) FROM {table}")));
        select.fetch_one(&self.store.database).await.unwrap()
    }

    async fn assert_no_reports(&self) {
        assert_eq!([self.count("reports").await, self.count("packs").await], [0, 0]);
        assert_eq!(self.packs().await, [""; 0]);
    }
}

async fn a_report_counts_once_and_is_known_after_its_commit(site: &Site) {
    let host = Host::start(site, &named("t")).await;
    let Host { store, task, .. } = &host;
    let id = host.open_batch(|spec| spec.guarantee = guarantee(3)).await;
    let forged = async || store.add_reports(task, id, &[report_as(id, (1, 9), None, None)]).await;
    assert_eq!(host.upload(id, &[1, 2, 1]).await, [NOW, NOW, BEFORE]);
    assert_eq!(host.upload(id, &[2, 3]).await, [BEFORE, NOW]);
    assert_eq!(forged().await.unwrap(), [Err(Declined::NonceTaken)]);
    assert_eq!(host.packs().await.len(), 2);
    assert_eq!(host.batches().await, [(BatchState::Open, [3, 3, 0])]);
    assert_eq!(store.unverified_tasks().await.unwrap(), ["t".into()].into());

    store.close_batch(task, id).await.unwrap();
    assert!(matches!(store.fix_batch(task, id).await.unwrap(), Fixing::Unverified));
    assert_eq!(host.upload(id, &[3, 4]).await, [BEFORE, LATE]);
    for _ in 0..2 {
        assert_eq!(host.fix(id).await.unwrap(), [1, 2, 3]);
    }
    assert!(store.unverified_tasks().await.unwrap().is_empty());
    assert_eq!(store.spent(task).await.unwrap().unwrap().participations, 1);
    for _ in 0..2 {
        host.store_sum(id).await;
    }
    assert_eq!(host.batches().await, [(BatchState::Summed, [3, 0, 0])]);
    let Some(CohortState::Summed(_, sum)) = store.cohort_state("t", id.into()).await.unwrap()
    else {
        panic!("the sum is not a cohort's")
    };
    assert_eq!(store.sum(&sum).await.unwrap().sum, [1.5, -2.0]);

    host.commit(&[id.into()]).await.unwrap();
    host.store_sum(id).await;
    assert!(is_superseded(host.commit(&[id.into()]).await));
    assert_eq!(host.batches().await, []);
    host.assert_no_reports().await;
    assert_eq!(forged().await.unwrap(), [LATE]);
    for (day, known) in [(90, BEFORE), (92, LATE)] {
        store.forget_cohorts(days(day)).await.unwrap();
        assert_eq!(host.upload(id, &[1, 4]).await, [known, LATE]);
    }
    assert_eq!(host.count("receipts").await, 0);
}

async fn a_batch_takes_no_more_than_its_room_and_nothing_once_expired(site: &Site) {
    let host = Host::start(site, &named("t")).await;
    let id = host.open_batch(|_| {}).await;
    assert_eq!(host.upload(id, &[1, 2, 3]).await, [NOW; 3]);
    assert_eq!(host.upload(id, &[4, 5, 1]).await, [NOW, LATE, BEFORE]);
    assert_eq!(host.upload(id, &[6]).await, [LATE]);
    let expired = host.open_batch(|spec| spec.signed.terms.expiry = 1).await;
    assert_eq!(host.upload(expired, &[1]).await, [LATE]);
    let other = Host::of_new(&host.store, &host.node, &named("other")).await;
    let others = other.open_batch(|_| {}).await;
    assert_eq!(host.upload(others, &[1]).await, [LATE]);
    assert_eq!(host.store.batch_layout("t", others).await.unwrap(), None);
    assert_eq!(host.store.batch_layout("t", id).await.unwrap(), Some(LAYOUT));
    assert_eq!(host.packs().await.len(), 2);

    assert!(!host.store.drop_batch(&host.task, id).await.unwrap());
    assert!(host.store.drop_batch(&host.task, expired).await.unwrap());
    let states = [(BatchState::Open, [4, 4, 0]), (BatchState::Failed, [0; 3])];
    assert_eq!(host.batches().await, states);
    host.store.batch_discarded(expired).await.unwrap();
    assert_eq!(host.batches().await, states[..1]);
    assert!(host.store.failures("t", 1).await.unwrap().is_empty());
}

async fn every_report_that_races_with_closing_is_in_the_sum_or_late(site: &Site) {
    let host = &Host::start(site, &named("t")).await;
    let id = host.open_batch(|spec| spec.signed.terms.max_reports = 20).await;
    assert_eq!(host.upload(id, &[0, 1]).await, [NOW; 2]);
    // Two senders have each report, as when a client tries again at another node.
    let send = async |first: u8| {
        let mut verdicts = Vec::new();
        for number in (first..26).step_by(2) {
            verdicts.push((number, host.upload(id, &[number]).await[0]));
        }
        verdicts
    };
    let close = async {
        while host.batches().await[0].1[0] < 8 {}
        host.fix(id).await.unwrap()
    };
    let race = async { tokio::join!(join_all([2, 2, 3, 3].map(send)), close) };
    let (verdicts, listed) = tokio::time::timeout(Duration::from_secs(120), race).await.unwrap();
    let verdicts = verdicts.concat();
    let new = verdicts.iter().filter(|(_, verdict)| *verdict == NOW).map(|&(number, _)| number);
    let mut stored = Vec::from_iter(new.chain([0, 1]));
    stored.sort();
    assert_eq!(listed, stored);
    assert!(listed.len() <= 20);
    for (number, verdict) in verdicts {
        assert_eq!(verdict.is_ok(), listed.contains(&number), "{number}: {verdict:?}");
    }
    assert_eq!(host.packs().await.len() as i64, host.count("packs").await);
}

async fn a_rejected_report_gives_back_its_room_and_not_its_participation(site: &Site) {
    let host = Host::start(site, &named("t")).await;
    let id = host.open_batch(|spec| spec.guarantee = guarantee(1)).await;
    assert_eq!(host.upload_as(id, 1, Some("ann"), None).await, NOW);
    assert_eq!(host.upload(id, &[2, 3, 4, 5]).await, [NOW, NOW, NOW, LATE]);
    host.verify(id, &[1, 2, 4]).await;
    assert_eq!(host.batches().await, [(BatchState::Open, [1, 0, 3])]);
    assert_eq!(host.packs().await.len(), 1);
    assert_eq!(host.upload_as(id, 6, Some("ann"), None).await, Err(Declined::BudgetSpent));

    assert_eq!(host.fix(id).await, None);
    assert!(host.store.spent(&host.task).await.unwrap().is_none());
    assert_eq!(host.upload(id, &[5]).await, [NOW]);
    assert_eq!(host.fix(id).await.unwrap(), [3, 5]);
}

async fn a_lost_vector_costs_only_itself(site: &Site) {
    let host = Host::start(site, &named("t")).await;
    let Host { store, task, .. } = &host;
    let id = host.open_batch(|spec| spec.signed.terms.max_reports = 9).await;
    host.upload(id, &[1]).await;
    let lost = host.packs().await.remove(0);
    store.delete_object(&lost).await.unwrap();
    host.upload(id, &[2, 3, 4, 5]).await;
    // A bit of the second is flipped, and the last is cut short.
    let pack = host.packs().await.remove(0);
    let mut bytes = store.get(&pack).await.unwrap().unwrap().to_vec();
    bytes[LAYOUT.upload_bytes()] ^= 1;
    bytes.pop();
    store.put(&pack, bytes.into()).await.unwrap();

    // A blob store that is away has lost nothing.
    host.verify(id, &[]).await;
    store.close_batch(task, id).await.unwrap();
    let owner = store.get(crate::bucket::OWNER).await.unwrap().unwrap();
    store.delete_object(crate::bucket::OWNER).await.unwrap();
    assert!(matches!(store.fix_batch(task, id).await, Err(StoreError::WrongBlobStore)));
    store.put(crate::bucket::OWNER, owner).await.unwrap();

    assert_eq!(host.fix(id).await.unwrap(), [2, 4]);
    assert_eq!(host.batches().await, [(BatchState::Fixed, [2, 0, 3])]);
    store.delete_object(&pack).await.unwrap();
    assert!(matches!(store.fix_batch(task, id).await.unwrap(), Fixing::Lost(_)));
}

async fn a_subject_keeps_to_its_budget_its_interval_and_one_report_a_batch(site: &Site) {
    let mut task = named("t");
    task.round.min_interval = Duration::from_secs(3600);
    let host = Host::start(site, &task).await;
    let mut ids = Vec::new();
    for _ in 0..3 {
        ids.push(host.open_batch(|spec| spec.guarantee = guarantee(2)).await);
    }
    let (ann, tag) = (Some("ann"), Some(DedupTag::new(b"a device", "t", 0)));
    let both = [1, 2].map(|number| report_as(ids[0], (number, 1), ann, None));
    let verdicts = host.store.add_reports(&host.task, ids[0], &both).await.unwrap();
    assert_eq!(verdicts, [NOW, Err(Declined::InBatch)]);
    assert_eq!(host.upload_as(ids[0], 1, ann, None).await, BEFORE);
    assert_eq!(host.upload_as(ids[0], 3, Some("bob"), tag).await, NOW);
    assert_eq!(host.upload_as(ids[0], 4, None, tag).await, Err(Declined::InBatch));

    let Err(Declined::TooSoon(wait)) = host.upload_as(ids[1], 1, ann, None).await else {
        panic!("the interval has not passed")
    };
    assert!((3000..=3600).contains(&wait.as_secs()));
    let long_ago = "UPDATE subjects SET counted_at = '2020-01-01T00:00:00Z'";
    host.store.database.execute(long_ago).await.unwrap();
    assert_eq!(host.upload_as(ids[1], 1, ann, tag).await, NOW);
    assert_eq!(host.upload_as(ids[2], 1, ann, None).await, Err(Declined::BudgetSpent));

    let bob = TokenSubject("bob".into());
    let may_report = async |id| host.store.may_report(&host.task, id, Some(&bob), None).await;
    assert_eq!(may_report(ids[0]).await.unwrap(), Err(Declined::InBatch));
    assert_eq!(may_report(ids[2]).await.unwrap(), Ok(()));
    host.store.database.execute("UPDATE subjects SET barred = 1").await.unwrap();
    assert_eq!(host.upload_as(ids[2], 3, Some("bob"), None).await, Err(Declined::Barred));
}

async fn a_device_evaluates_a_version_once_over_all_batches(site: &Site) {
    let host = Host::start(site, &named("t")).await;
    let mut ids = Vec::new();
    for version in [0, 0, 1] {
        ids.push(host.open_batch(|spec| spec.workload = evaluation(version)).await);
    }
    let tag = |device: &str, version| Some(DedupTag::new(device.as_bytes(), "t", version));
    let (ann, again) = (Some("ann"), Err(Declined::AlreadyEvaluated));
    assert_eq!(host.upload_as(ids[0], 1, ann, None).await, Err(Declined::NoDedupTag));
    assert_eq!(host.upload_as(ids[0], 1, ann, tag("a", 1)).await, Err(Declined::NoDedupTag));
    assert_eq!(host.upload_as(ids[0], 1, ann, tag("a", 0)).await, NOW);
    assert_eq!(host.upload_as(ids[1], 2, None, tag("a", 0)).await, again);
    assert_eq!(host.upload_as(ids[1], 2, ann, tag("b", 0)).await, again);
    assert_eq!(host.upload_as(ids[2], 2, ann, tag("a", 1)).await, NOW);
    assert_eq!(host.count("subjects").await, 0);

    // What is rejected leaves no row that anyone could make more of.
    let rows = host.count("evaluators").await;
    assert_eq!(host.upload_as(ids[0], 3, None, tag("c", 0)).await, NOW);
    host.verify(ids[0], &[3]).await;
    assert_eq!(host.count("evaluators").await, rows);

    host.store.fail_batch(&host.task, ids[0], "a cause").await.unwrap();
    assert_eq!(host.upload_as(ids[1], 1, ann, tag("a", 0)).await, NOW);
}

async fn a_batch_that_fails_before_it_is_fixed_costs_nobody_anything(site: &Site) {
    let host = Host::start(site, &named("t")).await;
    let open = async || host.open_batch(|spec| spec.guarantee = guarantee(1)).await;
    let (first, second, third) = (open().await, open().await, open().await);
    assert_eq!(host.upload_as(first, 1, Some("ann"), None).await, NOW);
    for _ in 0..2 {
        host.store.fail_batch(&host.task, first, "it expired").await.unwrap();
    }
    assert_eq!(host.upload_as(first, 1, Some("ann"), None).await, LATE);
    host.assert_no_reports().await;

    assert_eq!(host.upload_as(second, 1, Some("ann"), None).await, NOW);
    host.upload(second, &[2]).await;
    host.fix(second).await.unwrap();
    host.store.fail_batch(&host.task, second, "the helper refused").await.unwrap();
    assert_eq!(host.upload_as(third, 1, Some("ann"), None).await, Err(Declined::BudgetSpent));

    host.upload(third, &[1, 2]).await;
    host.fix(third).await.unwrap();
    host.store_sum(third).await;
    host.store.abandon(&host.task, &[third.into()], "no model").await.unwrap();
    assert_eq!(host.batches().await, [(BatchState::Failed, [0; 3]); 3]);
    host.assert_no_reports().await;
    assert_eq!(host.count("receipts").await, 0);
    let failures = host.store.failures("t", 1).await.unwrap();
    let mut causes = Vec::from_iter(failures.into_iter().map(|failure| failure.cause));
    causes.sort();
    assert_eq!(causes, ["it expired", "no model", "the helper refused"]);
}

async fn a_restart_fails_batches_and_a_deletion_leaves_no_report(site: &Site) {
    let host = Host::start(site, &named("t")).await;
    let store = &host.store;
    let trains = host.open_batch(|_| {}).await;
    let evaluates = host.open_batch(|spec| spec.workload = evaluation(0)).await;
    host.upload(trains, &[1]).await;
    host.upload_as(evaluates, 1, None, Some(DedupTag::new(b"a", "t", 0))).await.unwrap();
    let setup = store.setup("t").await.unwrap().unwrap();
    store.push(&setup, weights(1), &Default::default(), None).await.unwrap().unwrap();
    let failed = (BatchState::Failed, [0; 3]);
    assert_eq!(host.batches().await, [failed, (BatchState::Open, [1, 1, 0])]);
    assert!(is_superseded(store.close_batch(&host.task, evaluates).await));

    let proposal = Proposal::bare(&named("t"), Shape(Vec::new()), weights(0), Scale::FIRST);
    store.restart(&setup, &proposal).await.unwrap();
    assert_eq!(host.batches().await, [failed; 2]);
    host.assert_no_reports().await;

    let host = Host::claim(store, &host.node, "t").await;
    host.upload(host.open_batch(|_| {}).await, &[1]).await;
    host.store.delete(&host.task).await.unwrap();
    let deleted = async { while !host.packs().await.is_empty() {} };
    tokio::time::timeout(Duration::from_secs(60), deleted).await.unwrap();
    host.assert_no_reports().await;
}

async fn retention_and_the_sweep_spare_what_a_batch_needs(site: &Site) {
    let mut task = named("t");
    task.server.keep_versions = Some(1);
    let host = Host::start(site, &task).await;
    let Host { store, task, .. } = &host;
    host.commit(&[]).await.unwrap();
    let (id, old) = (host.open_batch(|_| {}).await, host.head().await);
    host.upload(id, &[1, 2]).await;
    host.commit(&[]).await.unwrap();
    let kept = async || {
        Unneeded::default().prune(store, task, Duration::ZERO, Instant::now()).await.unwrap();
        let blobs =
            [old.weights, old.quantized.unwrap()].map(|digest| store.open_blob("t", digest));
        Vec::from_iter(join_all(blobs).await.into_iter().map(|blob| blob.unwrap().is_some()))
    };
    assert_eq!(kept().await, [true; 2]);
    put(store, &format!("{}/reports/{}", task.id, random_name()), "crashed").await;
    assert_eq!(store.sweep(SystemTime::now() + 2 * ORPHAN_AGE).await.unwrap(), 1);
    store.forget_cohorts(days(1000)).await.unwrap();
    assert_eq!(host.fix(id).await.unwrap(), [1, 2]);
    host.store_sum(id).await;
    assert_eq!(kept().await, [false; 2]);
}

async fn a_copy_has_the_stored_reports(site: &Site) {
    let host = Host::start(site, &named("t")).await;
    let [done, id] = [host.open_batch(|_| {}).await, host.open_batch(|_| {}).await];
    host.upload(id, &[1]).await;
    host.store.delete_object(&host.packs().await[0]).await.unwrap();
    host.upload(id, &[2, 3]).await;
    host.upload(done, &[1, 2]).await;
    host.fix(done).await.unwrap();
    host.store_sum(done).await;
    host.commit(&[done.into()]).await.unwrap();

    let other = Site::sqlite();
    let store = other.open().await;
    assert_eq!(host.store.copy_to(&store).await.unwrap().lost, [""; 0]);
    let copy = Host::claim(&store, &add_node(&store).await, "t").await;
    assert_eq!(copy.upload(done, &[1, 3]).await, [BEFORE, LATE]);
    assert_eq!(copy.upload(id, &[3, 4]).await, [BEFORE, NOW]);
    assert_eq!(copy.fix(id).await.unwrap(), [2, 3, 4]);
}

#[tokio::test]
#[ignore = "it stores 5,300 reports in each database"]
async fn a_batch_of_several_pages_is_summed_whole_and_deleted_whole() {
    let count: u32 = 5300;
    for site in [Site::sqlite(), Site::postgres().await] {
        let host = Host::start(&site, &named("t")).await;
        let Host { store, task, .. } = &host;
        let id = host.open_batch(|spec| spec.signed.terms.max_reports = count).await;
        let numbered = |number: u32| {
            let masked = Vector::new(LAYOUT, [1], &[number.into()]).into_bytes();
            let nonce = Nonce(Digest::of(&number.to_le_bytes()).0.as_chunks().0[0]);
            let part = Part::new(nonce, SealedSeed([7; _]), LAYOUT, &masked).unwrap();
            NewReport::new(id, part, masked.into(), Some(TokenSubject(number.to_string())), None)
        };
        // No page of rows ends where a pack does.
        for numbers in Vec::from_iter(0..count).chunks(300) {
            let reports = Vec::from_iter(numbers.iter().copied().map(numbered));
            assert_eq!(
                store.add_reports(task, id, &reports).await.unwrap(),
                vec![NOW; reports.len()]
            );
            let new = store.unverified(id, 300).await.unwrap();
            store.note_verified(task, id, &new, &vec![true; reports.len()]).await.unwrap();
        }
        store.close_batch(task, id).await.unwrap();
        let Fixing::Fixed { masked, parts, .. } = store.fix_batch(task, id).await.unwrap() else {
            panic!("the batch is not fixed")
        };
        let all = i64::from(count);
        assert_eq!((parts.len() as i64, masked.values().next()), (all, Some(all)));
        assert_eq!(masked.totals().next(), Some(all * (all - 1) / 2));
        host.store_sum(id).await;
        host.commit(&[id.into()]).await.unwrap();
        host.assert_no_reports().await;
        assert_eq!(host.count("receipts").await, all);
        let again = [0, 4999, 5000, count - 1, count].map(numbered);
        let verdicts = store.add_reports(task, id, &again).await.unwrap();
        assert_eq!(verdicts, [BEFORE, BEFORE, BEFORE, BEFORE, LATE]);
    }
}
