//! What the database knows of a task, in memory.

use covey_rounds::{CohortSpec, Facts, Member, Participation, Query, SubjectRecord, Workload};
use covey_shared::evaluation::Scoring;
use covey_shared::wire::Outcome;
use covey_shared::{CohortId, Digest, ModelInfo, Ticket, weights};

/// Stands for the graph and for `[data]`, which no device reads.
const GRAPH: &[u8] = b"graph";

#[derive(Clone, PartialEq)]
pub enum State {
    Running,
    Summed,
    Committed(u32),
    Failed(String),
}

pub struct Row {
    pub spec: CohortSpec,
    pub state: State,
    pub uploaders: Vec<Member>,
}

pub struct Store {
    /// The model has a weight for each device, and as many classes.
    pub devices: usize,
    pub latest: u32,
    /// In the order of their placing.
    pub rows: Vec<Row>,
}

impl Store {
    /// Every weight is its version's number.
    fn weights(&self, version: u32) -> Vec<u8> {
        weights::to_bytes(&vec![version as f32; self.devices])
    }

    pub fn model(&self, version: u32) -> ModelInfo {
        let (graph, weights) = (Digest::of(GRAPH), Digest::of(&self.weights(version)));
        ModelInfo { version, graph, weights, data: graph, quantized: false, tables: None }
    }

    pub fn blob(&self, digest: Digest) -> Vec<u8> {
        let mut blobs =
            (0..=self.latest).map(|version| self.weights(version)).chain([GRAPH.into()]);
        blobs.find(|blob| Digest::of(blob) == digest).expect("a client asks for a blob that exists")
    }

    pub fn row(&mut self, id: CohortId) -> Option<&mut Row> {
        self.rows.iter_mut().find(|row| row.spec.id == id)
    }

    /// `None` while the cohort runs, or its sum waits for its round.
    pub fn outcome(&mut self, id: CohortId, ticket: &Ticket) -> Option<Outcome> {
        let Some(row) = self.row(id) else {
            return Some(Outcome::Aborted { cause: "unknown".into() });
        };
        let counted = row.uploaders.iter().any(|member| member.receipt == ticket.receipt());
        match row.state.clone() {
            State::Running | State::Summed => None,
            State::Committed(version) => Some(Outcome::Committed { version, counted }),
            State::Failed(cause) => Some(Outcome::Aborted { cause }),
        }
    }

    /// Whether a cohort in that state has a member of that name, who uploaded if the cohort has ended.
    fn has(&self, state: &State, name: Digest, of: impl Fn(&Workload) -> bool) -> bool {
        let rows = self.rows.iter().filter(|row| row.state == *state && of(&row.spec.workload));
        rows.flat_map(
            |row| if *state == State::Running { &row.spec.members } else { &row.uploaders },
        )
        .any(|member| member.names().any(|own| own == name))
    }

    pub fn answer(&self, query: Query, facts: &mut Facts) {
        match query {
            Query::Published => facts.published = Some(None),
            Query::Subject(name) => {
                let is_in = |state| self.has(state, name, |_| true);
                let is_in_round = is_in(&State::Running) || is_in(&State::Summed);
                facts.subject = Some(SubjectRecord { is_in_round, ..SubjectRecord::default() });
            }
            Query::Participation { who, version } => {
                let measures = |workload: &Workload| !matches!(workload, Workload::Train(_));
                let is_in = |state: State| who.names().any(|name| self.has(&state, name, measures));
                facts.participation = Some(if is_in(State::Committed(version)) {
                    Participation::Counted
                } else if is_in(State::Running) {
                    Participation::Member
                } else {
                    Participation::Free
                });
            }
            Query::ReleasedFault { .. } => facts.released_fault = Some(None),
            Query::Declined { .. } => panic!("the task has no helper"),
            Query::WindowClosed { .. } => facts.window_closed = Some(false),
            Query::Model { version, bins } => {
                facts.model =
                    Scoring::new(self.devices as u32, bins).map(|own| (self.model(version), own));
            }
        }
    }
}
