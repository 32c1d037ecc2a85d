//! Tells the supervisor who is attached, and keeps that answer true until it has acted on it.
//!
//! A sealed endpoint lets no new client in. Those that come meanwhile wait, and all who are
//! attached are served as ever.

use std::collections::BTreeMap;

use vblk_front::SOCKETS_OUTLIVE_THE_ROUTER;
use vblk_protocol::{Clients, Notice};

use super::Worker;
use super::fronts::Front;

/// A disk, and one of its endpoints or else all of them.
type Scope = (usize, Option<u64>);

/// How many surveys have sealed each scope.
#[derive(Default)]
pub struct Seals(BTreeMap<Scope, usize>);

impl Seals {
    pub fn covers(&self, disk: usize, endpoint: Option<u64>) -> bool {
        self.0.contains_key(&(disk, None)) || self.0.contains_key(&(disk, endpoint))
    }
}

#[derive(Default)]
pub struct Surveys {
    /// What each question has sealed.
    open: BTreeMap<u64, Vec<Scope>>,
    unanswered: Vec<u64>,
}

impl Surveys {
    #[inline]
    pub fn has_unanswered(&self) -> bool {
        !self.unanswered.is_empty()
    }
}

impl Worker {
    pub(super) fn seal(&mut self, question: u64, scopes: Vec<Scope>) {
        self.unseal(question);
        for scope in &scopes {
            *self.core.seals.0.entry(*scope).or_default() += 1;
            self.apply_seals(scope.0);
        }
        self.surveys.open.insert(question, scopes);
        self.surveys.unanswered.push(question);
    }

    pub(super) fn unseal(&mut self, question: u64) {
        for scope in self.surveys.open.remove(&question).unwrap_or_default() {
            let seals = &mut self.core.seals.0;
            if let Some(more @ 2..) = seals.remove(&scope) {
                seals.insert(scope, more - 1);
            }
            self.apply_seals(scope.0);
        }
    }

    fn apply_seals(&mut self, disk: usize) {
        for id in self.fronts.of_disk(Some(disk)) {
            if let Some(Front { place, .. }) = self.fronts.wake(id, self.now) {
                place.is_sealed = self.core.seals.covers(disk, place.endpoint);
            }
            self.fronts.knock(id, self.now, &mut self.core);
        }
    }

    /// Ends the turn in which the questions came, so that clients which had left are not counted.
    #[cold]
    pub(super) fn answer_surveys(&mut self) {
        for question in std::mem::take(&mut self.surveys.unanswered) {
            let mut clients = Clients::default();
            match self.surveys.open.get(&question).map(Vec::as_slice) {
                Some([]) => {
                    let describe = |it: &Front| Some((it.place.disk, self.stranded(it)?));
                    clients.stranded.extend(self.fronts.all().filter_map(describe));
                }
                Some(scopes) => {
                    clients.attached.extend(scopes.iter().flat_map(|it| self.attached_to(*it)))
                }
                None => {}
            }
            self.core.notices.push(Notice::Clients { question, clients });
        }
    }

    /// The endpoints in a scope that have a client. One that waits for its disk to open again counts.
    fn attached_to(&self, (disk, only): Scope) -> Vec<Scope> {
        let ids = [self.fronts.of_disk(None), self.fronts.of_disk(Some(disk))].concat();
        let fronts = ids.into_iter().filter_map(|id| self.fronts.get(id));
        let served = fronts.filter(|it| it.front_end.has_clients(disk)).map(|it| it.place.endpoint);
        let waiting = self.core.keeper.endpoints_with_survivors(disk).into_iter().map(Some);
        let endpoints = served.chain(waiting).filter(|it| only.is_none() || *it == only);
        endpoints.map(|endpoint| (disk, endpoint)).collect()
    }

    /// Describes a front end's clients that would not outlive the router.
    fn stranded(&self, front: &Front) -> Option<String> {
        // The schemes have no endpoint, and their clients always outlive the router.
        let endpoint = front.place.endpoint.filter(|_| front.has_clients())?;
        if self.core.keeper.is_endangered(endpoint) {
            Some("a client for which the supervisor has too few handles".into())
        } else {
            (!SOCKETS_OUTLIVE_THE_ROUTER).then(|| "a client".into())
        }
    }
}
