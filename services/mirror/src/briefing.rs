//! What a mirror's process has been told at its start, in the form that its code uses.

use vblk_function::Start;
use vblk_function::control::{Host, Situation, Standing};

use crate::Settings;
use crate::change::ChangedLegs;
use crate::page::{Paging, SUMS_PER_SECTOR};

#[derive(Clone, Debug)]
pub struct Briefing {
    pub settings: Settings,
    /// The leg that the user has declared to be right.
    pub force: Option<String>,
    /// It is only to say what forcing that leg would cost.
    pub is_preview: bool,
    pub legs: ChangedLegs,
    /// For each child: where it is, and who else can get at it.
    pub reach: Vec<Standing>,
    pub host: Host,
    /// The time at the start, in seconds since 1970.
    pub now: u64,
}

impl Briefing {
    pub fn new(start: &Start, settings: Settings, situation: &Situation) -> Self {
        let names_of = |is_chosen: fn(&Standing) -> bool| {
            let children = start.children.iter().zip(&situation.children);
            let chosen = children.filter(|(_, standing)| is_chosen(standing));
            chosen.map(|(child, _)| child.name.clone()).collect()
        };
        Self {
            settings,
            force: situation.force.as_ref().map(|force| force.leg.clone()),
            is_preview: situation.force.as_ref().is_some_and(|force| force.is_preview),
            legs: ChangedLegs {
                new: names_of(|it| it.is_new),
                reopened: names_of(|it| it.is_reopened),
                overwrite: names_of(|it| it.may_overwrite),
                dropped: situation.has_dropped_a_child,
                is_forced: situation.is_forced,
            },
            reach: situation.children.clone(),
            host: situation.host.clone(),
            now: situation.now,
        }
    }

    pub fn paging(&self) -> Paging {
        Paging { per_sector: self.settings.sums_per_sector.clamp(1, SUMS_PER_SECTOR) }
    }

    pub fn reach(&self, child: u8) -> Standing {
        self.reach.get(usize::from(child)).copied().unwrap_or_default()
    }

    pub fn shares_a_leg(&self) -> bool {
        self.reach.iter().any(|it| it.is_shared)
    }
}
