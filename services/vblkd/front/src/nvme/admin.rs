//! The admin commands (5) that all transports have, and the log pages (5.14).

use vblk_nvme::command::{admin, nvm};
use vblk_nvme::{ALL_NAMESPACES, Command, PAGE_BYTES, Status, log};
use zerocopy::{FromZeros, IntoBytes};

use super::features::KELVIN;
use super::identify::{FIRMWARE, padded};
use super::namespace::NAMESPACE;
use super::{Controller, Namespace, Outcome, Transport, dword, qword, words};

/// Retain Asynchronous Event, in dword 10 of Get Log Page.
const RETAIN_EVENT: u32 = 1 << 15;

pub enum Answer {
    Result(u32),
    Data(Vec<u8>),
    /// It comes from `Events::next_answer`.
    Later,
    /// The transport should give up that I/O command if it can. The result is 1.
    Abort {
        queue: u16,
        id: u16,
    },
}

impl Controller {
    /// `discovery` is the log page of a discovery controller.
    pub fn execute<T>(
        &mut self,
        command: &Command,
        namespace: &Namespace<T>,
        discovery: &[u8],
    ) -> Outcome<Answer> {
        let transport = self.profile.transport;
        Ok(match command.opcode {
            _ if command.is_fused() => return Err(Status::INVALID_FIELD),
            admin::IDENTIFY => Answer::Data(self.identify(command, &namespace.disk)?),
            admin::GET_LOG_PAGE => Answer::Data(self.log_page(command, namespace, discovery)?),
            admin::GET_FEATURES => Answer::Result(self.get_feature(command)?),
            admin::SET_FEATURES => Answer::Result(self.set_feature(command)?),
            admin::ASYNC_EVENT => self.events.request(command.id.get()).map(|()| Answer::Later)?,
            admin::KEEP_ALIVE if transport != Transport::Pci => Answer::Result(0),
            admin::ABORT if transport != Transport::Discovery => match words(command, 0) {
                [0, id] => Answer::Result((!self.events.abort(id)).into()),
                [queue, id] => Answer::Abort { queue, id },
            },
            _ => return Err(Status::INVALID_OPCODE),
        })
    }

    pub fn announce_growth(&mut self) {
        self.events.has_grown = true;
        if self.features.events & admin::NAMESPACE_NOTICES != 0
            && self.profile.transport != Transport::Discovery
        {
            self.events.raise(log::Event::NAMESPACE_CHANGED);
        }
    }

    fn log_page<T>(
        &mut self,
        command: &Command,
        namespace: &Namespace<T>,
        discovery: &[u8],
    ) -> Outcome<Vec<u8>> {
        let page = dword(command, 0).to_le_bytes()[0];
        let is_discovery = self.profile.transport == Transport::Discovery;
        let whole = match page {
            log::DISCOVERY if is_discovery => discovery.to_vec(),
            _ if is_discovery => return Err(Status::INVALID_LOG_PAGE),
            _ if ![0, NAMESPACE, ALL_NAMESPACES].contains(&command.namespace.get()) => {
                return Err(Status::INVALID_NAMESPACE);
            }
            log::ERRORS => self.events.error_log(),
            log::HEALTH => self.health(namespace).as_bytes().to_vec(),
            log::FIRMWARE => {
                [&[1, 0, 0, 0, 0, 0, 0, 0][..], &padded::<8>(FIRMWARE, b' '), &[0; 496]].concat()
            }
            log::CHANGED_NAMESPACES => {
                let first = if self.events.has_grown { NAMESPACE } else { 0 };
                [&first.to_le_bytes()[..], &[0; PAGE_BYTES - 4]].concat()
            }
            log::EFFECTS => self.effects(),
            _ => return Err(Status::INVALID_LOG_PAGE),
        };
        let last_dword = u64::from(words(command, 1)[0]) << 16 | u64::from(words(command, 0)[1]);
        let len = u32::try_from((last_dword + 1) * 4)
            .ok()
            .filter(|len| *len <= self.profile.max_transfer);
        let offset = usize::try_from(qword(command, 2)).ok().filter(|offset| offset % 4 == 0);
        let (len, rest) =
            len.zip(offset.and_then(|it| whole.get(it..))).ok_or(Status::INVALID_FIELD)?;
        if dword(command, 0) & RETAIN_EVENT == 0 {
            self.events.page_was_read(page);
        }
        let mut data = rest.to_vec();
        data.resize(len as usize, 0);
        Ok(data)
    }

    fn health<T>(&self, namespace: &Namespace<T>) -> log::Health {
        let (mut page, counts) = (log::Health::new_zeroed(), &namespace.counts);
        (page.warnings, page.kelvin) = (self.features.warnings(), KELVIN.into());
        (page.spare_percent, page.spare_threshold_percent) = (100, 10);
        [page.units_read, page.units_written] =
            counts.bytes.map(|it| u128::from(it.div_ceil(512_000)).into());
        page.commands = counts.commands.map(|it| u128::from(it).into());
        page.media_errors = u128::from(counts.media_errors).into();
        page.logged_errors = u128::from(self.events.error_count).into();
        page
    }

    /// Commands Supported and Effects (5.14.1.5).
    fn effects(&self) -> Vec<u8> {
        use admin::*;
        const SUPPORTED: u8 = 1;
        const CHANGES_BLOCKS: u8 = 2;
        let own: &[u8] = match self.profile.transport {
            Transport::Pci => &[
                DELETE_SUBMISSION_QUEUE,
                CREATE_SUBMISSION_QUEUE,
                DELETE_COMPLETION_QUEUE,
                CREATE_COMPLETION_QUEUE,
                DOORBELL_BUFFERS,
            ],
            _ => &[KEEP_ALIVE],
        };
        let mut page = vec![0; PAGE_BYTES];
        for opcode in [GET_LOG_PAGE, IDENTIFY, ABORT, SET_FEATURES, GET_FEATURES, ASYNC_EVENT]
            .iter()
            .chain(own)
        {
            page[usize::from(*opcode) * 4] = SUPPORTED;
        }
        for (opcodes, effects) in [
            ([nvm::FLUSH, nvm::READ, nvm::COMPARE], SUPPORTED),
            ([nvm::WRITE, nvm::WRITE_ZEROES, nvm::DATASET_MANAGEMENT], SUPPORTED | CHANGES_BLOCKS),
        ] {
            opcodes.into_iter().for_each(|opcode| page[1024 + usize::from(opcode) * 4] = effects);
        }
        page
    }
}
