//! Follows what each function is told and what it offers, by its start and by updates.

mod trials;

use std::collections::BTreeMap;

use vblk_function::control::{Child, Update, Updated};
use vblk_function::{Geometry, Offer, Start};

use crate::config::Kind;
use crate::world::World;

#[derive(Default)]
pub struct Offers {
    /// By number: the name of each export. None while the function may have either of two.
    pub names: Vec<Option<String>>,
    pub geometry: Vec<Result<Geometry, String>>,
    /// The size of its first child, as it last started with or answered an update with.
    pub child_size: u64,
    /// How many updates it has done.
    pub updates: u64,
    /// What the start or the update that it has not answered has told it.
    told_names: Vec<(usize, String)>,
    told_child_size: u64,
    told_is_far: bool,
    /// What each export was last offered as, under this supervisor.
    last_offered: BTreeMap<String, Geometry>,
    /// The most that its first export has ever been offered with.
    pub largest: u64,
}

fn first_size(children: &[Child]) -> u64 {
    children[0].geometry.as_ref().map_or(0, |geometry| geometry.size)
}

impl Offers {
    /// Follows the supervisor's death.
    pub fn forget(&mut self) {
        *self = Self { updates: self.updates, largest: self.largest, ..Self::default() };
    }

    pub fn note_start(&mut self, start: &Start, is_far: bool) {
        self.told_names = start.exports.iter().cloned().enumerate().collect();
        self.told_child_size = first_size(&start.children);
        self.told_is_far = is_far;
    }

    /// Adds whether a pool's child `is_far`, which the core cannot know here.
    pub fn note_update(&mut self, update: &mut Update, is_far: bool) {
        update.is_far = (self.told_is_far != is_far).then_some(is_far);
        log::info!("{update:?}");
        self.told_names.clone_from(&update.exports);
        self.told_child_size = update.children.as_deref().map_or(self.child_size, first_size);
        self.told_is_far = is_far;
        for (number, name) in &update.exports {
            if let Some(old) = self.names.get_mut(*number) {
                old.take_if(|old| old != name);
            }
        }
    }

    pub fn note_ready(&mut self, offer: &mut Offer) {
        self.note_exports(offer.exports.iter_mut().enumerate());
    }

    /// `may_fail` says whether the node has a reason to refuse, other than a lack of space.
    pub fn note_answer(&mut self, answer: &mut Updated, may_fail: bool) {
        log::info!("{answer:?}");
        match answer {
            Updated::Done { exports, .. } => {
                self.note_exports(exports.iter_mut().map(|(number, offered)| (*number, offered)));
                self.updates += 1;
            }
            Updated::Refused(why) => {
                assert!(may_fail || why.contains("space") || why.contains("full"), "{why}");
                self.child_size = self.told_child_size;
            }
            Updated::NeedsRestart => panic!("a function wants a restart"),
        }
    }

    fn note_exports<'a>(
        &mut self,
        exports: impl Iterator<Item = (usize, &'a mut Result<Geometry, String>)>,
    ) {
        self.child_size = self.told_child_size;
        for (number, name) in std::mem::take(&mut self.told_names) {
            self.names.resize(self.names.len().max(number + 1), None);
            self.names[number] = Some(name);
        }
        self.geometry.resize(self.names.len(), Err("it is not open".into()));
        for (number, offered) in exports {
            self.geometry[number] = offered.clone();
            let name = self.names[number].clone().unwrap();
            match (&offered, self.last_offered.get(&name)) {
                (Ok(geometry), _) => drop(self.last_offered.insert(name, *geometry)),
                // A run deletes snapshots that are served, to see the pool take back their leases.
                // `vblk snap delete` refuses that, and the core would fail a pool that has lost an
                // export, so it is not told.
                (Err(_), Some(last)) => *offered = Ok(*last),
                (Err(_), None) => {}
            }
        }
        // Whatever has died or lost power, no node takes back a size that it has served.
        if let Ok(Geometry { size, .. }) = self.geometry[0] {
            assert!(size >= self.largest, "it has shrunk from {} to {size}", self.largest);
            self.largest = size;
        }
    }
}

impl World {
    /// Changes a setting that no guest can tell from the data.
    pub fn change_a_setting(&mut self) {
        let node = self.rng.choice(&mut self.stack.nodes).unwrap();
        match node.kind {
            Kind::Crypt => node.settings["allow_discards"] = self.rng.bool().into(),
            Kind::Cache => node.settings["size"] = (32_768 << self.rng.u32(..7)).into(),
            Kind::Snap => {
                node.settings["fail_when_full"] = self.rng.bool().into();
                node.is_far = self.rng.u8(..3) == 0;
            }
            _ => return,
        }
        self.stack.reload();
    }

    /// A change may fail only for a reason that the run has given it.
    pub fn judge_a_failed_change(&mut self, error: &str) {
        // What a function refuses has been judged when it said so. A snapshot or a clone may be
        // gone by the time that a disk is put on it.
        let is_refused = ["mirror \"", "snap \"", "has no volume", "has no snapshot"]
            .iter()
            .any(|it| error.contains(it));
        // The undo of a change that was refused may be late too: ticks are many and quick here.
        let is_late = error.lines().next().is_some_and(|line| line.contains("in time"));
        let has_a_cause = if is_late { self.kills_often() } else { is_refused };
        let may_lack_space = self.tight || self.crowded;
        assert!(has_a_cause || may_lack_space || self.excused || self.is_wounded(), "{error}");
        self.tally.failed_changes += 1;
    }
}
