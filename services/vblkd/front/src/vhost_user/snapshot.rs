//! What the next router is told of a client, and how it goes on from that.
//!
//! Handles are named by their parts. Where a queue stands is not here, but in its record.

use std::io;

use serde::{Deserialize, Serialize};
use vblk_os::Interrupt;
use vhost::vhost_user::VhostUserProtocolFeatures;

use super::Device;
use super::block::Features;
use super::client::Client;
use super::inflight::{Region, Source};
use super::slot::{Settings, Slot, Started};
use crate::Port;
use crate::vmm::{Held, nonsense, part};

#[derive(Deserialize, Serialize)]
struct Snapshot {
    features: u64,
    protocol: u64,
    inflight: Option<Source>,
    back_channel: Option<u16>,
    known_size: Option<u64>,
    slots: Vec<SavedSlot>,
}

#[derive(Deserialize, Serialize)]
struct SavedSlot {
    settings: Settings,
    kick: Option<u16>,
    call: Option<u16>,
    error: Option<u16>,
    started: Option<SavedStart>,
}

#[derive(Deserialize, Serialize)]
struct SavedStart {
    /// `None` stands for our own region.
    region: Option<Source>,
    skipped: u16,
}

impl SavedSlot {
    fn of(slot: &Slot) -> Self {
        let start = |it: &Started| SavedStart { region: it.region.source(), skipped: it.skipped };
        Self {
            settings: slot.settings.clone(),
            kick: slot.kick.as_ref().map(Held::number),
            call: slot.call.as_ref().map(Held::number),
            error: slot.error.as_ref().map(Held::number),
            started: slot.started.as_ref().map(start),
        }
    }
}

impl Client {
    /// Ends a message, and sends its reply.
    pub fn commit(&mut self, port: &dyn Port) -> io::Result<()> {
        let snapshot = Snapshot {
            features: self.features.0,
            protocol: self.protocol.bits(),
            inflight: self.inflight.as_ref().and_then(Region::source),
            back_channel: self.back_channel.as_ref().map(Held::number),
            known_size: self.known_size,
            slots: self.slots.iter().map(SavedSlot::of).collect(),
        };
        self.channel.commit_snapshot(&snapshot, &self.memory, port)
    }

    /// Makes a new client what the last router had committed, if anything. It changes no snapshot,
    /// so this router may die at any point too.
    pub fn restore(&mut self, device: &mut Device, port: &dyn Port) -> io::Result<()> {
        let deposit = self.channel.handles.take_deposit(part::REQUESTS);
        self.own_region = deposit.map(Region::adopt_own).transpose()?;
        if let Some(snapshot) = self.channel.restore::<Snapshot>(&mut self.memory)? {
            if snapshot.slots.len() > super::MAX_QUEUES.into() {
                return Err(nonsense("its queues"));
            }
            self.features = Features(snapshot.features);
            self.protocol = VhostUserProtocolFeatures::from_bits_truncate(snapshot.protocol);
            self.inflight = snapshot.inflight.map(|it| self.restore_region(it)).transpose()?;
            self.back_channel = self.channel.handles.adopt(snapshot.back_channel)?;
            self.known_size = snapshot.known_size;
            for saved in snapshot.slots {
                let slot = self.restore_slot(saved, port)?;
                self.slots.push(slot);
            }
            self.update_queues(device, port)?;
            self.announce_size(device.disk.size);
        }
        self.channel.handles.release_unused(port);
        Ok(())
    }

    fn restore_region(&mut self, source: Source) -> io::Result<Region> {
        if let Some(region) = self.inflight.as_ref().filter(|it| it.source() == Some(source)) {
            return Ok(region.clone());
        }
        Region::restore(source, &mut self.channel.handles, &self.memory)
    }

    fn restore_slot(&mut self, saved: SavedSlot, port: &dyn Port) -> io::Result<Slot> {
        let mut slot = Slot { settings: saved.settings, ..Slot::default() };
        if let Some(SavedStart { region, skipped }) = saved.started {
            let region = match region {
                Some(source) => self.restore_region(source)?,
                None => self.own_region.clone().ok_or_else(|| nonsense("its requests"))?,
            };
            slot.started = Some(Started { region, skipped });
        }
        let handles = &mut self.channel.handles;
        slot.call = handles.adopt(saved.call)?.map(|it| it.map(Interrupt));
        slot.error = handles.adopt(saved.error)?.map(|it| it.map(Interrupt));
        if let Some(kick) = handles.adopt(saved.kick)? {
            slot.set_kick(kick, port)?;
        }
        Ok(slot)
    }
}
