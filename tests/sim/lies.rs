//! Devices that lie among the crashes: bits rot, and writes are lost or land in the wrong place.
//!
//! Each block is spoiled on one leg at most, so a guest must never notice. And in every run, with
//! lies or without, a mirror may blame only a leg that has really been at fault.

use serde_json::json;
use vblk_function::control::{Cause, Report};
use vblk_function::store::Block;
use vblk_mirror::Scrubbed;
use vblk_sums::Table;
use zerocopy::FromBytes;

use crate::config::{Kind, index_of};
use crate::device::{Device, Lie, SECTOR};
use crate::legs::trials::FIRST;
use crate::stack::{SCRUB, Stack};
use crate::world::{Faults, SECTORS, Tally, World};

const SECTORS_PER_BLOCK: usize = 8;
const BITMAP: usize = 2 * SECTORS_PER_BLOCK;
const ALIKE: usize = FIRST - SECTORS_PER_BLOCK;

/// The bits of a block of a bitmap, unless it is damaged.
fn bitmap(device: &Device, first: usize, magic: &[u8; 8]) -> Option<Block> {
    let block = Block::read_from_bytes(&device.shown(first..first + SECTORS_PER_BLOCK)).unwrap();
    block.is_sound(*magic).then_some(block)
}

/// Whether a leg says that a region is being written, as `docs/formats.md` has it.
fn dirty_regions(device: &Device) -> impl Fn(usize) -> bool + use<> {
    let intent = bitmap(device, BITMAP, b"vblkbits");
    let has_alike = intent.as_ref().is_some_and(|it| it.generation == 1);
    let alike = bitmap(device, ALIKE, b"vblksame").filter(|_| has_alike);
    let has = |bits: &Block, bit: usize| bits.words[bit / 64].get() >> (bit % 64) & 1 != 0;
    move |region| {
        intent.as_ref().is_none_or(|it| has(it, region))
            && !alike.as_ref().is_some_and(|it| has(it, region))
    }
}

impl Stack {
    fn has_a_faulty_device(&self, node: usize) -> bool {
        match self.nodes[node].kind {
            Kind::File(_) => {
                let before =
                    self.nodes[..node].iter().filter(|it| matches!(it.kind, Kind::File(_)));
                self.router.files.all[before.count()].has_been_faulty
            }
            _ => self.nodes[node].on.iter().any(|child| self.has_a_faulty_device(*child)),
        }
    }

    /// Fails the run if a mirror reports a fault that no device has had.
    pub fn check_for_false_alarm(&mut self, mirror: usize, report: &Report) {
        match report {
            Report::Healed(legs) => {
                for leg in legs.iter().filter(|leg| leg.value > 0) {
                    let node = index_of(leg.name.split('/').next().unwrap()).unwrap();
                    assert!(self.has_a_faulty_device(node), "a false alarm: {leg:?}");
                    self.heals += 1;
                }
            }
            Report::Cause(Some(Cause::DataLost)) => {
                assert!(self.may_lose_data, "node {mirror} says that data is lost");
            }
            _ => {}
        }
    }
}

impl World {
    fn lowest_mirror(&self) -> usize {
        self.stack.nodes.iter().position(|node| node.kind == Kind::Mirror).unwrap()
    }

    /// Has one of the first `liars` devices spoil something, now or at its next write.
    pub fn tell_a_lie(&mut self, liars: usize) {
        let mirror = self.lowest_mirror();
        // While the sums are computed anew, nothing is promised for the regions that need that.
        let is_current = |memory| Table::new(memory).unwrap().is_current();
        if !self.stack.is_up(mirror) || !self.stack.sums_of(mirror).is_some_and(is_current) {
            return;
        }
        let (liar, legs) = (self.rng.usize(..liars), self.stack.router.files.all.len());
        let device = &mut self.stack.router.files.all[liar];
        device.share = Some((liar, legs));
        let end = device.sectors();
        let sector = match self.rng.u8(..8) {
            0 => [BITMAP, ALIKE][self.rng.usize(..2)] + self.rng.usize(..SECTORS_PER_BLOCK),
            1 | 2 => end - self.rng.usize(1..=(end - FIRST) / 8),
            3 => self.rng.usize(FIRST..end),
            _ => FIRST + self.rng.usize(..256) + [0, 3904][self.rng.usize(..2)],
        };
        let sector = sector.min(end - 1);
        match self.rng.u8(..3) {
            0 => device.spoil(sector, self.rng.usize(..4096)),
            1 => device.next_lie = Some(Lie::Lose),
            _ => device.next_lie = Some(Lie::Misdirect(sector)),
        }
        self.tally.lies += 1;
    }

    /// Follows the death of everything. Takes back the lies in the regions that were being written,
    /// for which nothing is promised.
    pub fn take_back_uncovered_lies(&mut self) {
        let node = &self.stack.nodes[self.lowest_mirror()];
        let region_sectors =
            usize::try_from(node.settings["region_size"].as_u64().unwrap() / SECTOR).unwrap();
        let data = FIRST..FIRST + usize::try_from(node.offers.largest / SECTOR).unwrap();
        let devices = &mut self.stack.router.files.all;
        let bitmaps: Vec<_> = devices.iter().map(dirty_regions).collect();
        let is_dirty =
            |sector: usize| bitmaps.iter().any(|it| it((sector - FIRST) / region_sectors));
        for device in devices {
            device.next_lie = None;
            device.lies.retain(|sector, _| !(data.contains(sector) && is_dirty(*sector)));
        }
    }

    /// One scrub repairs everything, so that the next finds nothing.
    pub fn scrub_lies_away(&mut self) {
        self.stack.router.files.all.iter_mut().for_each(|device| device.next_lie = None);
        for repair in [true, false] {
            self.rest();
            let found = self.scrub_to_the_end(repair, None);
            assert!(found.repaired == found.damaged && found.lost == 0, "{found:?}");
        }
    }

    pub fn scrub_to_the_end(&mut self, repair: bool, trust: Option<String>) -> Scrubbed {
        self.last_scrub = None;
        let params = json!({"repair": repair, "trust": trust});
        self.stack.command(self.lowest_mirror(), SCRUB, "scrub", params);
        self.run_until(|world| world.last_scrub.is_some());
        self.last_scrub.take().unwrap()
    }

    /// Rounds of work and crashes on a mirror whose legs lie. Some seeds have other layers above it.
    fn run_with_lies(seed: u64, tally: Tally) -> Tally {
        let layers: &[Kind] = match seed % 16 {
            0 => &[Kind::Crypt, Kind::Snap, Kind::Mirror],
            1 => &[Kind::Crypt, Kind::Mirror],
            _ => &[Kind::Mirror],
        };
        let mut world = Self::of(seed, Some(layers), tally);
        let liars = world.rng.usize(1..=world.stack.router.files.all.len());
        world.faults = Faults::Lies(liars);
        world.crowded = false;
        world.changes_legs = false;
        world.stack.never_time_out();
        world.run_rounds(4);
        world.read_back(std::slice::from_ref(&(0..SECTORS)));
        world.compare_legs(false);
        world.tally.heals += world.stack.heals;
        world.tally
    }
}

#[test]
fn guests_notice_no_rot_and_no_lost_or_misdirected_write_among_crashes() {
    let tally = crate::run_seeds(World::run_with_lies);
    assert!(crate::seeds().count() < 100 || tally.lies > 0 && tally.heals > 0);
}
