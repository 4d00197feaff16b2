//! Joins clients and a server in memory, one step at a time, on a clock that jumps.

use std::time::Duration;

use covey_shared::secagg::client::{Advertised, Policy, Shared, Uploaded, Violation};
use covey_shared::secagg::server::{Answer, Cohort, Timeouts, Upload};
use covey_shared::secagg::{
    Abort, Advert, Delivery, Fraction, Masked, Recovery, Reveal, Roster, Shares, Sizing, Step,
    Terms,
};
use covey_shared::vector::{Layout, Sign, Vector, Width, combine};
use covey_shared::{CohortId, Digest, Refusal, Ticket};
use rand::SeedableRng;
use rand::rngs::StdRng;

pub const SILENCE: Duration = Duration::from_secs(10);
pub const LONGEST_STEP: Duration = Duration::from_secs(60);

pub fn sizing(clients: u32, dropout: u8, collusion: u8) -> Option<Sizing> {
    Sizing::plan(clients, Fraction::percent(dropout), Fraction::percent(collusion))
}

/// Far smaller than any sparse graph that is planned, and private only if nobody colludes.
pub fn small_sparse_graph() -> Sizing {
    Sizing::new(8, 4, 2, 1).unwrap()
}

fn usual_sizing(count: usize) -> Sizing {
    sizing(count as u32, 30, 5).unwrap()
}

fn one_hot_layout(count: usize) -> Layout {
    Layout { width: Width::Bits32, values: count, totals: 1 }
}

pub struct Client {
    pub ticket: Ticket,
    pub advertised: Option<Advertised>,
    pub shared: Option<Shared>,
    pub uploaded: Option<Uploaded>,
}

pub struct Harness {
    pub server: Cohort,
    pub terms: Terms,
    pub clients: Vec<Client>,
    pub now: Duration,
    pub rng: StdRng,
    pub ending: Option<Result<Recovery, Abort>>,
}

impl Harness {
    pub fn new(count: usize, seed: u64) -> Self {
        Self::with_adverts(count, seed, |_| ())
    }

    /// `alter` changes what the server receives.
    pub fn with_adverts(count: usize, seed: u64, alter: impl Fn(&mut [(Ticket, Advert)])) -> Self {
        Self::seal(usual_sizing(count), one_hot_layout(count), seed, alter)
    }

    pub fn with_sizing(sizing: Sizing) -> Self {
        Self::seal(sizing, one_hot_layout(sizing.clients() as usize), 1, |_| ())
    }

    pub fn with_layout(count: usize, layout: Layout, seed: u64) -> Self {
        Self::seal(usual_sizing(count), layout, seed, |_| ())
    }

    fn seal(
        sizing: Sizing,
        layout: Layout,
        seed: u64,
        alter: impl Fn(&mut [(Ticket, Advert)]),
    ) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let terms =
            Terms { cohort: CohortId::random(&mut rng), binding: Digest::of(b"a model"), layout };
        let (clients, mut adverts): (_, Vec<_>) = (0..sizing.clients())
            .map(|_| {
                let (ticket, (secrets, advert)) =
                    (Ticket::random(&mut rng), Advertised::new(&mut rng));
                (
                    Client { ticket, advertised: Some(secrets), shared: None, uploaded: None },
                    (ticket, advert),
                )
            })
            .unzip();
        alter(&mut adverts);
        let timeouts = Timeouts { silence: SILENCE, step: LONGEST_STEP };
        let adverts = adverts.iter().map(|(ticket, advert)| (ticket.receipt(), *advert)).collect();
        let server = Cohort::seal(&terms, sizing, adverts, timeouts, Duration::ZERO, &mut rng)
            .with_collusion(Fraction::percent(5));
        Self { server, terms, clients, now: Duration::ZERO, rng, ending: None }
    }

    pub fn ticket(&self, i: usize) -> Ticket {
        self.clients[i].ticket
    }

    /// Each client fills a lane of its own, so that one counted twice or not at all shows.
    pub fn one_hot(&self, i: usize) -> Vector {
        Vector::new(self.terms.layout, (0..).map(|lane| if lane == i { -7 } else { 0 }), &[1 << 40])
    }

    pub fn roster(&self, i: usize) -> Roster {
        let Ok(Answer::Roster(roster)) = self.server.answer(&self.ticket(i), Step::Advertise)
        else {
            panic!("no roster")
        };
        roster
    }

    pub fn inbox(&self, i: usize) -> Vec<Delivery> {
        let Ok(Answer::Inbox(inbox)) = self.server.answer(&self.ticket(i), Step::Share) else {
            panic!("no inbox")
        };
        inbox
    }

    pub fn make_shares(&mut self, i: usize) -> Shares {
        let (terms, roster) = (self.terms, self.roster(i));
        // The least wary policy, so that any valid cohort can be tried.
        let policy =
            Policy { min_clients: 2, min_collusion: Fraction::percent(0), ..Policy::default() };
        self.deal(i, &terms, &roster, &policy).unwrap()
    }

    /// As `make_shares`, for a client that was told these terms and this roster.
    pub fn deal(
        &mut self,
        i: usize,
        terms: &Terms,
        roster: &Roster,
        policy: &Policy,
    ) -> Result<Shares, Violation> {
        let secrets = self.clients[i].advertised.take().unwrap();
        let (shared, shares) = secrets.share(terms, roster, policy, &mut self.rng)?;
        self.clients[i].shared = Some(shared);
        Ok(shares)
    }

    pub fn make_upload(&mut self, i: usize, input: Vector) -> Masked {
        let inbox = self.inbox(i);
        let (uploaded, masked) =
            self.clients[i].shared.take().unwrap().mask(&inbox, input).unwrap().finish();
        self.clients[i].uploaded = Some(uploaded);
        masked
    }

    pub fn make_reveal(&mut self, i: usize) -> Reveal {
        let Ok(Answer::Dropouts(dropped)) = self.server.answer(&self.ticket(i), Step::Upload)
        else {
            panic!("no list")
        };
        self.clients[i].uploaded.take().unwrap().unmask(&dropped).unwrap()
    }

    pub fn upload(&mut self, i: usize, bytes: &[u8]) -> Result<(), Refusal> {
        let add = |sum: &mut [u8], bytes: &[u8], width| combine(sum, bytes, width, Sign::Plus);
        self.server.upload(&self.ticket(i), &Upload::new(bytes), add)
    }

    /// These clients send the step's message honestly.
    pub fn send(&mut self, step: Step, who: impl IntoIterator<Item = usize>) {
        for i in who {
            let ticket = self.ticket(i);
            match step {
                Step::Advertise => unreachable!("the cohort is sealed"),
                Step::Share => {
                    let shares = self.make_shares(i);
                    self.server.share(&ticket, shares)
                }
                Step::Upload => {
                    let masked = self.make_upload(i, self.one_hot(i));
                    self.upload(i, masked.as_bytes())
                }
                Step::Unmask => {
                    let reveal = self.make_reveal(i);
                    self.server.unmask(&ticket, &reveal)
                }
            }
            .unwrap();
        }
    }

    /// As `send`, then waits out the others. Does nothing once the cohort has ended.
    pub fn step(&mut self, step: Step, who: impl IntoIterator<Item = usize>) {
        if self.ending.is_none() {
            self.send(step, who);
            self.now = self.now.max(self.server.deadline().unwrap());
            self.ending = self.server.advance(self.now);
        }
    }

    pub fn sum(&mut self) -> Result<Vector, Abort> {
        self.ending.take().expect("the cohort has ended")?.unmask(|vector, masks| {
            vector
                .segments(4096)
                .for_each(|mut segment| masks.iter().for_each(|mask| mask.apply(&mut segment)));
        })
    }

    /// The clients whose one-hot inputs make up the sum, which must hold nothing else.
    pub fn counted(&mut self) -> Result<Vec<usize>, Abort> {
        let sum = self.sum()?;
        assert!(sum.values().all(|lane| lane == 0 || lane == -7));
        let counted: Vec<usize> =
            sum.values().enumerate().filter(|(_, lane)| *lane != 0).map(|(i, _)| i).collect();
        assert!(sum.totals().eq([(counted.len() as i64) << 40]));
        Ok(counted)
    }
}
