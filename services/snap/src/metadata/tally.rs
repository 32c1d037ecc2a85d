//! Compares the references that a view's maps hold with the counts of the same instant, in
//! memory that does not grow with the pool.
//!
//! Each stretch of the pool has one sum, of a hash of each cluster times its count less its
//! references. Where that is not zero, a second walk looks at single clusters.

use std::collections::{BTreeMap, BTreeSet};

const MAX_STRETCHES: u64 = 1 << 18;
const SHORTEST: u64 = 64;
/// How many clusters a second walk looks at, unless one stretch has more.
const WATCHED: usize = 1 << 14;

#[derive(Clone, Copy, Default)]
pub struct Account {
    pub count: u64,
    pub references: u64,
    /// One of the volumes that refer to it.
    pub volume: Option<u32>,
}

#[derive(Default)]
pub struct Tally {
    /// How many clusters the pool had at the view's instant. Those that it grows by are left out.
    clusters: u64,
    shift: u32,
    sums: Vec<u64>,
    watched: BTreeSet<u64>,
    accounts: BTreeMap<u64, Account>,
    /// The counts of the clusters below this have been taken.
    pub counted: u64,
}

/// Odd, so that no multiple of it is zero.
fn hash(cluster: u64) -> u64 {
    let stir = |word: u64| (word ^ word >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    stir(stir(stir(cluster + 1))) | 1
}

impl Tally {
    pub fn new(clusters: u64) -> Self {
        let length = clusters.div_ceil(MAX_STRETCHES).max(SHORTEST).next_power_of_two();
        let sums = (0..clusters.div_ceil(length)).map(|_| 0).collect();
        Self { clusters, shift: length.ilog2(), sums, ..Self::default() }
    }

    fn add(&mut self, cluster: u64, times: u64) -> Option<&mut Account> {
        let stretch = (cluster < self.clusters).then_some(cluster >> self.shift)?;
        let sum = self.sums.get_mut(usize::try_from(stretch).ok()?)?;
        *sum = sum.wrapping_add(hash(cluster).wrapping_mul(times));
        self.watched.contains(&stretch).then(|| self.accounts.entry(cluster).or_default())
    }

    pub fn add_count(&mut self, cluster: u64, count: u64) {
        if let Some(account) = self.add(cluster, count) {
            account.count = account.count.wrapping_add(count);
        }
    }

    pub fn add_references(&mut self, cluster: u64, references: u64, volume: Option<u32>) {
        if let Some(account) = self.add(cluster, references.wrapping_neg()) {
            account.references += references;
            account.volume = volume;
        }
    }

    /// Makes up for a change to a count that is still to be taken.
    pub fn note_change(&mut self, cluster: u64, delta: i64) {
        if cluster >= self.counted {
            self.add_count(cluster, delta.wrapping_neg().cast_unsigned());
        }
    }

    /// The tally for a second walk, if anything is wrong.
    pub fn closer_look(&self) -> Option<Self> {
        let wrong = (0..).zip(&self.sums).filter(|(_, sum)| **sum != 0).map(|(stretch, _)| stretch);
        let watched: BTreeSet<_> = wrong.take((WATCHED >> self.shift).max(1)).collect();
        let sums = vec![0; self.sums.len()];
        let Self { clusters, shift, .. } = *self;
        (!watched.is_empty()).then(|| Self { clusters, shift, sums, watched, ..Self::default() })
    }

    /// What a second walk has found.
    pub fn wrong(&self) -> impl Iterator<Item = (u64, Account)> {
        let all = self.accounts.iter().map(|(cluster, account)| (*cluster, *account));
        all.filter(|(_, account)| account.count != account.references)
    }
}
