//! What each of "Front-end message types" does.
//!
//! A message that stops a queue is carried out only once that queue is idle, because the client
//! may reuse the queue's memory as soon as it has the answer. A message that fails is refused if
//! the client asked to be told, and otherwise costs it the connection.

use std::ops::Range;
use std::os::fd::OwnedFd;

use vblk_os::Interrupt;
use vhost::vhost_user::VhostUserProtocolFeatures as Protocol;
use vhost::vhost_user::message::{
    FrontendReq as Req, VhostUserConfig, VhostUserMemory, VhostUserMemoryRegion,
    VhostUserSingleMemoryRegion, VhostUserVringAddr, VhostUserVringState,
};
use vm_memory::ByteValued;
use zerocopy::{FromBytes, IntoBytes};

use super::Device;
use super::block::{self, Features};
use super::client::Client;
use super::error::Error;
use super::inflight::{Description, Region};
use super::message::{Message, parse};
use super::ring::Addresses;
use super::slot::Slot;
use crate::Port;
use crate::guest_memory::{self, MAX_REGIONS, UserAddress};
use crate::vmm::Held;

const PROTOCOL: Protocol = Protocol::MQ
    .union(Protocol::REPLY_ACK)
    .union(Protocol::CONFIG)
    .union(Protocol::BACKEND_REQ)
    .union(Protocol::INFLIGHT_SHMFD)
    .union(Protocol::RESET_DEVICE)
    .union(Protocol::CONFIGURE_MEM_SLOTS);

/// The most messages that are handled in a turn.
const BATCH: usize = 8;
/// Set beside the queue's index in a message that comes without its handle.
const NO_HANDLE: u64 = 0x100;

/// Where virtio-mmio has the configuration. cloud-hypervisor before v51 counts its offsets from
/// there. The configuration is at most this long, so no other client's offset is as high.
const MMIO_CONFIG: u32 = 0x100;

enum Reply {
    /// Sent only if the client asked for it.
    Ack {
        succeeded: bool,
    },
    Body(Vec<u8>, Option<Held<OwnedFd>>),
}

impl Reply {
    fn number(value: u64) -> Self {
        Self::Body(value.to_ne_bytes().into(), None)
    }
}

impl Client {
    /// Handles the messages that have arrived. An error ends the connection.
    pub fn converse(&mut self, device: &mut Device, port: &dyn Port) -> Result<(), Error> {
        for _ in 0..BATCH {
            let mut message = match self.deferred.take() {
                Some(message) => message,
                None => match Message::receive(&mut self.channel, port)? {
                    Some(message) => message,
                    None => break,
                },
            };
            let stops = self.stopped_by(&message);
            self.slots[stops.clone()].iter_mut().for_each(|slot| slot.stopping = true);
            if !self.is_drained() {
                self.deferred = Some(message);
                self.update_queues(device, port)?;
                break;
            }
            self.slots[stops].iter_mut().for_each(|slot| slot.stop(port));
            let result = self.query(&message, device, port).transpose().unwrap_or_else(|| {
                self.command(&mut message, device, port).or_else(|error| {
                    if !self.wants_ack(&message) {
                        return Err(error);
                    }
                    device.warnings.warn(Error::Failed(message.request, error.into()));
                    Ok(Reply::Ack { succeeded: false })
                })
            });
            let reply = result.map_err(|error| Error::Failed(message.request, error.into()))?;
            self.update_queues(device, port)?;
            self.set_reply(&message, reply);
            self.commit(port)?;
        }
        Ok(())
    }

    fn wants_ack(&self, message: &Message) -> bool {
        message.needs_ack && self.protocol.contains(Protocol::REPLY_ACK)
    }

    fn set_reply(&mut self, message: &Message, reply: Reply) {
        match reply {
            Reply::Body(body, handle) => message.reply(&mut self.channel, &body, handle),
            Reply::Ack { succeeded } if self.wants_ack(message) => {
                message.reply(&mut self.channel, &u64::from(!succeeded).to_ne_bytes(), None);
            }
            Reply::Ack { .. } => {}
        }
    }

    /// The slots that have to stop before `message` is carried out.
    fn stopped_by(&self, message: &Message) -> Range<usize> {
        let Ok(index) = parse::<u32>(&message.body).map(|index| index as usize) else {
            let resets = matches!(message.request, Req::RESET_OWNER | Req::RESET_DEVICE);
            return if resets { 0..self.slots.len() } else { 0..0 };
        };
        let stops = self.slots.get(index).is_some_and(|slot| match message.request {
            Req::GET_VRING_BASE => true,
            Req::SET_VRING_NUM | Req::SET_VRING_BASE => slot.started.is_some(),
            Req::SET_VRING_ADDR => {
                slot.started.is_some() && slot.settings.addresses != ring_addresses(message).ok()
            }
            _ => false,
        });
        if stops { index..index + 1 } else { 0..0 }
    }

    fn slot(&mut self, index: u32, device: &Device) -> Result<&mut Slot, Error> {
        if index >= device.disk.queues.into() {
            return Err(Error::NoSuchQueue(index));
        }
        let index = index as usize;
        if index >= self.slots.len() {
            self.slots.resize_with(index + 1, Slot::default);
        }
        Ok(&mut self.slots[index])
    }

    /// Answers a message that has a reply of its own, and so no way to be refused.
    fn query(
        &mut self,
        message: &Message,
        device: &Device,
        port: &dyn Port,
    ) -> Result<Option<Reply>, Error> {
        let body = &message.body;
        Ok(Some(match message.request {
            Req::GET_FEATURES => Reply::number(Features::offered(&device.disk).0),
            Req::GET_PROTOCOL_FEATURES => Reply::number(PROTOCOL.bits()),
            Req::GET_QUEUE_NUM => Reply::number(device.disk.queues.into()),
            Req::GET_MAX_MEM_SLOTS => Reply::number(MAX_REGIONS as u64),
            Req::GET_VRING_BASE => {
                let mut state: VhostUserVringState = parse(body)?;
                state.num = self.slot(state.index, device)?.settings.base.into();
                Reply::Body(state.as_slice().into(), None)
            }
            Req::GET_CONFIG => {
                let config: VhostUserConfig = parse(body)?;
                let mut reply = body.clone();
                let space = &mut reply[size_of::<VhostUserConfig>()..];
                if space.len() != config.size as usize {
                    return Err(Error::Malformed);
                }
                let offset = config.offset.checked_sub(MMIO_CONFIG).unwrap_or(config.offset);
                block::read_config(&device.disk, offset as usize, space);
                self.known_size = Some(device.disk.size);
                Reply::Body(reply, None)
            }
            Req::GET_INFLIGHT_FD => {
                let mut description = inflight_description(message)?;
                let file = self.channel.handles.keep(Region::create(&mut description)?, port)?;
                Reply::Body(description.as_bytes().into(), Some(file))
            }
            _ => return Ok(None),
        }))
    }

    fn command(
        &mut self,
        message: &mut Message,
        device: &Device,
        port: &dyn Port,
    ) -> Result<Reply, Error> {
        match message.request {
            Req::SET_OWNER => {}
            // A VMM may pass on features that it implements itself, or that the disk had before
            // it was made read-only.
            Req::SET_FEATURES => {
                self.features = Features(chosen(message, !Features::INCOMPATIBLE)?);
            }
            Req::SET_PROTOCOL_FEATURES => {
                self.protocol = Protocol::from_bits_truncate(chosen(message, PROTOCOL.bits())?);
            }
            // Memory and call handles stay: QEMU does not send them again.
            Req::RESET_OWNER | Req::RESET_DEVICE if message.body.is_empty() => {
                for Slot { settings, .. } in &mut self.slots {
                    settings.base = 0;
                    settings.addresses = None;
                    settings.enabled = false;
                    settings.unanswered.iter_mut().for_each(|it| it.heads.clear());
                }
                self.inflight = None;
            }
            // No field is writable. A guest can provoke this, so it must not end the connection.
            Req::SET_CONFIG => return Ok(Reply::Ack { succeeded: false }),
            Req::SET_BACKEND_REQ_FD => {
                self.back_channel = Some(self.channel.handles.keep(message.one_handle()?, port)?);
            }
            Req::SET_INFLIGHT_FD => {
                let (file, description) = (message.one_handle()?, inflight_description(message)?);
                let part = self.channel.handles.keep_file(&file, port)?;
                self.inflight = Some(Region::map(&description, &file, part, &self.memory)?);
            }
            Req::SET_MEM_TABLE | Req::ADD_MEM_REG | Req::REM_MEM_REG => {
                self.change_memory(message, port)?;
                self.memory_changed();
            }
            Req::SET_VRING_NUM | Req::SET_VRING_BASE | Req::SET_VRING_ENABLE => {
                let VhostUserVringState { index, num } = parse(&message.body)?;
                let slot = &mut self.slot(index, device)?.settings;
                match message.request {
                    Req::SET_VRING_NUM => slot.size = num,
                    Req::SET_VRING_BASE => slot.base = num.try_into().or(Err(Error::Malformed))?,
                    _ => slot.enabled = num != 0,
                }
            }
            Req::SET_VRING_ADDR => {
                let addresses = ring_addresses(message)?;
                self.slot(parse(&message.body)?, device)?.settings.addresses = Some(addresses);
            }
            Req::SET_VRING_KICK | Req::SET_VRING_CALL | Req::SET_VRING_ERR => {
                self.set_handle(message, device, port)?;
            }
            _ => return Err(Error::Unsupported),
        }
        Ok(Reply::Ack { succeeded: true })
    }

    fn change_memory(&mut self, message: &mut Message, port: &dyn Port) -> Result<(), Error> {
        if message.request != Req::SET_MEM_TABLE {
            let region: VhostUserSingleMemoryRegion = parse(&message.body)?;
            return match message.request {
                Req::ADD_MEM_REG => {
                    let file = message.one_handle()?;
                    let part = self.channel.handles.keep_file(&file, port)?;
                    Ok(self.memory.add(place_of(&region), &file, part)?)
                }
                // Some clients attach the region's file here too, and some do not.
                _ => self.memory.remove(place_of(&region)).then_some(()).ok_or(Error::NoSuchRegion),
            };
        }
        let table: VhostUserMemory = parse(&message.body)?;
        if table.num_regions as usize != message.handles.len() {
            return Err(Error::Handles);
        }
        let mut regions = &message.body[size_of::<VhostUserMemory>()..];
        let mut memory = self.memory.emptied();
        for file in &message.handles {
            let part = self.channel.handles.keep_file(file, port)?;
            memory.add(place_of(&parse(regions)?), file, part)?;
            regions = &regions[size_of::<VhostUserMemoryRegion>()..];
        }
        self.memory = memory;
        Ok(())
    }

    fn set_handle(
        &mut self,
        message: &mut Message,
        device: &Device,
        port: &dyn Port,
    ) -> Result<(), Error> {
        let value: u64 = parse(&message.body)?;
        let handle = (value & NO_HANDLE == 0).then(|| message.one_handle()).transpose()?;
        let handle = handle.map(|it| self.channel.handles.keep(it, port)).transpose()?;
        let slot = self.slot(value.to_le_bytes()[0].into(), device)?;
        if message.request == Req::SET_VRING_KICK {
            // A queue without a kick would have to be polled even when all is idle.
            slot.set_kick(handle.ok_or(Error::Unsupported)?, port)?;
            // QEMU ignores the news while its device is stopped, and does not ask after a reconnect.
            if value == 0 {
                self.announce_size(device.disk.size);
            }
            return Ok(());
        }
        if let Some(held) = &handle {
            rustix::io::ioctl_fionbio(&held.handle, true)?;
        }
        let bell = handle.map(|held| held.map(Interrupt));
        if message.request == Req::SET_VRING_ERR {
            slot.error = bell;
        } else {
            slot.call = bell;
            if slot.queue.is_some() {
                // The client may have stopped listening to the old handle before we last rang it.
                slot.ring_call();
            }
        }
        Ok(())
    }
}

fn place_of(region: &VhostUserMemoryRegion) -> guest_memory::Region {
    guest_memory::Region {
        address: region.guest_phys_addr,
        len: region.memory_size,
        user: region.user_addr,
        offset: region.mmap_offset,
    }
}

fn chosen(message: &Message, offered: u64) -> Result<u64, Error> {
    let bits: u64 = parse(&message.body)?;
    if bits & !offered == 0 { Ok(bits) } else { Err(Error::Features(bits & !offered)) }
}

fn ring_addresses(message: &Message) -> Result<Addresses, Error> {
    let at: VhostUserVringAddr = parse(&message.body)?;
    Ok(Addresses {
        descriptors: UserAddress(at.descriptor),
        available: UserAddress(at.available),
        used: UserAddress(at.used),
    })
}

fn inflight_description(message: &Message) -> Result<Description, Error> {
    Description::read_from_bytes(&message.body).map_err(|_| Error::Malformed)
}
