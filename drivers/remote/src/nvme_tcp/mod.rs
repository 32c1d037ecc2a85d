//! An NVMe/TCP host: one controller, with an admin queue that keeps it alive and one I/O queue.

mod queue;
mod reservation;

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use vblk_nvme::command::{BlockRange, admin, halves, nvm};
use vblk_nvme::register::{self, Capabilities, configuration};
use vblk_nvme::{self as nvme, Completion, PAGE_BYTES, fabrics, identify};
use vblk_os::Slice;
use vblk_ring::{Op, Status};
use zerocopy::{FromZeros, IntoBytes};

use self::queue::{Data, Queue};
use crate::NvmeTcp;
use crate::server::{Command, Dialer, MAX_DATA, Server, Shape, Site};
use crate::socket::Sockets;

const MAX_ENTRIES: u16 = 128;
const ADMIN_ENTRIES: u16 = 32;
/// A target drops a controller that has been silent for this long, and at most twice this long.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

pub struct Dial {
    pub sockets: Sockets,
    pub target: NvmeTcp,
}

pub struct Connection {
    site: Rc<Site>,
    admin: Queue,
    io: Queue,
    next_keep_alive: Duration,
    unanswered_since: Duration,
    namespace: u32,
    block_shift: u32,
    /// For each command id, room for the range that it discards.
    ranges: Slice,
    /// Ours, while this connection has the reservation.
    key: Option<u64>,
}

async fn execute(
    site: &Site,
    queue: &mut Queue,
    command: nvme::Command,
    data: Data,
) -> anyhow::Result<Completion> {
    queue.submit(0, command, data);
    let look = || {
        let mut ended = None;
        while ended.is_none()
            && queue.poll(false, |completion| {
                ended = Some(completion);
                Ok(())
            })?
        {}
        Ok(ended)
    };
    site.until(site.settings().timeout, look).await
}

/// An admin command that has to succeed. Returns its result.
async fn demand(
    site: &Site,
    queue: &mut Queue,
    what: &str,
    command: nvme::Command,
    data: Data,
) -> anyhow::Result<u64> {
    let completion = execute(site, queue, command, data).await?;
    ensure!(
        completion.status().code() == nvme::Status::SUCCESS,
        "{what} failed: {}",
        completion.status()
    );
    Ok(u64::from(completion.reserved.get()) << 32 | u64::from(completion.result.get()))
}

fn fabric<const N: usize>(kind: u8, dwords: [u32; N]) -> nvme::Command {
    nvme::Command::new(fabrics::OPCODE, kind.into(), dwords)
}

/// The namespace's UUID, else its NGUID, else its EUI-64.
fn identity(namespace: &identify::Namespace, mut descriptors: &[u8]) -> [u8; 16] {
    while let [kind @ 1..=255, len, _, _, rest @ ..] = descriptors {
        if let Some(uuid) = rest.first_chunk().filter(|_| *kind == identify::UUID) {
            return *uuid;
        }
        descriptors = rest.get(usize::from(*len)..).unwrap_or_default();
    }
    let ids = [namespace.unique_ids.first_chunk(), namespace.unique_ids.last_chunk()];
    ids.into_iter().flatten().copied().find(|id| *id != [0; 16]).unwrap_or_default()
}

impl Dial {
    /// Returns the controller's id.
    async fn connect(
        &self,
        queue: &mut Queue,
        id: u16,
        entries: u16,
        controller: u16,
    ) -> anyhow::Result<u16> {
        let (NvmeTcp { subsystem, host, .. }, mut data) =
            (&self.target, fabrics::Connect::new_zeroed());
        (data.host_id, data.controller) = (self.target.host_id, controller.into());
        for (field, name) in [(&mut data.subsystem, subsystem), (&mut data.host, host)] {
            field.iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from);
        }
        let buffer = Slice::anonymous(size_of::<fabrics::Connect>())?;
        buffer.store(0, &data);
        let keep_alive = if id == 0 { KEEP_ALIVE.as_millis().try_into()? } else { 0 };
        let command =
            fabric(fabrics::CONNECT, [u32::from(id) << 16, u32::from(entries) - 1, keep_alive]);
        let completion =
            execute(&self.sockets.site, queue, command, Data::ToController(buffer)).await?;
        match (completion.status().code(), completion.result.get()) {
            (nvme::Status::SUCCESS, result) => u16::try_from(result)
                .ok()
                .context("it requires authentication, which vblk does not speak"),
            // The offset of the subsystem's name in the data.
            (nvme::Status::INVALID_CONNECT_PARAMETER, 0x1_0100) => {
                bail!("it has no subsystem {subsystem}")
            }
            (nvme::Status::INVALID_HOST, _) => bail!("it does not admit the host {host}"),
            (nvme::Status::CONTROLLER_BUSY, _) => bail!("it has too many hosts"),
            _ => bail!("it refuses to connect to {subsystem}: {}", completion.status()),
        }
    }

    async fn enable(&self, queue: &mut Queue) -> anyhow::Result<Capabilities> {
        let site = &self.sockets.site;
        let mut property = async |kind, is_long: bool, offset: usize, value| {
            let command = fabric(kind, [is_long.into(), offset.try_into()?, value]);
            demand(site, queue, "enabling its controller", command, Data::None).await
        };
        let capabilities =
            Capabilities(property(fabrics::PROPERTY_GET, true, register::CAPABILITIES, 0).await?);
        ensure!(
            capabilities.has_nvm_commands() && capabilities.min_page_bytes() == PAGE_BYTES,
            "its controller is not of a kind that vblk knows"
        );
        property(
            fabrics::PROPERTY_SET,
            false,
            register::CONFIGURATION,
            configuration::ENTRY_SIZES | configuration::ENABLE,
        )
        .await?;
        let deadline = site.now() + capabilities.timeout();
        while property(fabrics::PROPERTY_GET, false, register::STATUS, 0).await?
            & u64::from(register::status::READY)
            == 0
        {
            ensure!(site.now() <= deadline, "its controller does not become ready");
            site.sleep(Duration::from_millis(10)).await;
        }
        Ok(capabilities)
    }
}

impl Dialer for Dial {
    type Server = Connection;

    async fn open(&self) -> anyhow::Result<(Connection, Shape)> {
        let (site, NvmeTcp { digests, namespace: id, .. }) = (&self.sockets.site, &self.target);
        let [first, second] = self.sockets.dial().await?;
        let mut queue = Queue::greet(first, *digests, 1).await?;
        let controller_id =
            self.connect(&mut queue, 0, ADMIN_ENTRIES, fabrics::ANY_CONTROLLER).await?;
        let capabilities = self.enable(&mut queue).await?;

        let page = Slice::anonymous(PAGE_BYTES)?;
        let mut describe = async |what, namespace| {
            let command = nvme::Command::new(admin::IDENTIFY, namespace, [what]);
            page.zero();
            demand(site, &mut queue, "Identify", command, Data::FromController(page.clone()))
                .await
                .map(|_| &page)
        };
        let controller: identify::Controller = describe(identify::CONTROLLER, 0).await?.load(0);
        let missing = || format!("it has no namespace {id}");
        let namespace: identify::Namespace =
            describe(identify::NAMESPACE, *id).await.with_context(missing)?.load(0);
        let format = namespace.format().filter(|_| namespace.blocks != 0).with_context(missing)?;
        ensure!(
            format.metadata_bytes == 0 && (9..=12).contains(&format.block_shift),
            "its blocks are not of 512 to 4,096 bytes without metadata"
        );
        let descriptors: [u8; PAGE_BYTES] = match controller.version.get() {
            0x1_0300.. => describe(identify::NAMESPACE_IDS, *id).await?.load(0),
            _ => [0; PAGE_BYTES],
        };
        let one_queue = nvme::Command::new(admin::SET_FEATURES, 0, [admin::NUMBER_OF_QUEUES, 0]);
        demand(site, &mut queue, "asking for a queue", one_queue, Data::None).await?;

        let most = [
            controller.max_commands.get(),
            capabilities.max_queue_entries().try_into().unwrap_or(0),
        ];
        let entries = most.into_iter().filter(|it| *it > 1).fold(MAX_ENTRIES, u16::min);
        let mut io = Queue::greet(second, *digests, entries.into()).await?;
        self.connect(&mut io, 1, entries, controller_id).await?;
        io.inline = (controller.capsule_sizes[0].get() as usize * 16)
            .saturating_sub(size_of::<nvme::Command>());

        let (block_shift, has): (u32, _) =
            (format.block_shift.into(), |bit| controller.optional_nvm.get() & bit != 0);
        let max_range = nvm::MAX_BLOCKS << block_shift;
        let shape = Shape {
            size: namespace.blocks.get().saturating_mul(1u64 << block_shift),
            block_size: 1u32 << block_shift,
            read_only: namespace.attributes & identify::Namespace::WRITE_PROTECTED != 0,
            identity: identity(&namespace, &descriptors),
            lasting_identity: identity(&namespace, &descriptors),
            refusal: None,
            reserves: site.settings().is_leg
                && has(reservation::SUPPORTED)
                && namespace.as_bytes()[reservation::CAPABILITIES_AT]
                    & reservation::CAN_WRITE_EXCLUSIVE
                    != 0,
            unmaps: has(identify::Controller::WRITE_ZEROES)
                && namespace.deallocation & identify::Namespace::ZEROES_DEALLOCATE != 0,
            has_cache: controller.volatile_cache & 1 != 0,
            max_data: if let shift @ 1..6 = controller.max_transfer {
                4096 << shift
            } else {
                MAX_DATA.into()
            },
            max_zeros: if has(identify::Controller::WRITE_ZEROES) { max_range } else { 0 },
            max_discard: if has(identify::Controller::DATASET_MANAGEMENT) { max_range } else { 0 },
            depth: entries - 1,
        };
        let sockets = [&queue, &io].map(|it| it.stream.socket.clone()).into();
        let ranges = Slice::anonymous(usize::from(entries) * size_of::<BlockRange>())?;
        let mut connection = Connection {
            site: site.clone(),
            admin: queue,
            io,
            next_keep_alive: site.now(),
            unanswered_since: site.now(),
            namespace: *id,
            block_shift,
            ranges,
            key: None,
        };
        self.sockets.fence(sockets, 2 * KEEP_ALIVE, || connection.keep_alive()).await?;
        Ok((connection, shape))
    }

    async fn reserve(&self, connection: &mut Connection, may_preempt: bool) -> anyhow::Result<()> {
        let key = self.target.host_id.first_chunk().copied().map_or(0, u64::from_le_bytes);
        connection.reserve(key.max(1), may_preempt).await
    }
}

impl Connection {
    fn keep_alive(&mut self) -> anyhow::Result<()> {
        let check = |it: Completion| {
            ensure!(it.status().code().0 == 0, "a keep-alive failed: {}", it.status());
            Ok(())
        };
        while self.admin.poll(false, check)? {}
        if self.site.has_come(self.next_keep_alive) {
            if self.admin.in_flight == 0 {
                self.admin.submit(0, nvme::Command::new(admin::KEEP_ALIVE, 0, []), Data::None);
                self.unanswered_since = self.site.now();
                while self.admin.poll(false, check)? {}
            }
            let patience = self.site.settings().timeout.max(KEEP_ALIVE);
            ensure!(
                self.site.now() < self.unanswered_since + patience,
                crate::server::silence(patience)
            );
            self.next_keep_alive = self.site.now() + KEEP_ALIVE / 3;
            self.site.has_come(self.next_keep_alive);
        }
        Ok(())
    }
}

impl Server for Connection {
    fn submit(&mut self, id: u16, Command { op, offset, len, data }: Command) {
        let (start, blocks) = (offset >> self.block_shift, halves(len >> self.block_shift)[0]);
        let ranged = |opcode, flags: u32| {
            let [low, high] = halves(start);
            nvme::Command::new(opcode, self.namespace, [low, high, flags | (blocks - 1)])
        };
        let (command, data) = match (op, data) {
            (Op::Read, Some(data)) => (ranged(nvm::READ, 0), Data::FromController(data)),
            (Op::Write, Some(data)) => (ranged(nvm::WRITE, 0), Data::ToController(data)),
            (Op::Zero, _) => (ranged(nvm::WRITE_ZEROES, 0), Data::None),
            (Op::Unmap, _) => (ranged(nvm::WRITE_ZEROES, nvm::MAY_DEALLOCATE), Data::None),
            (Op::Discard, _) => {
                let range = self
                    .ranges
                    .slice(usize::from(id) * size_of::<BlockRange>(), size_of::<BlockRange>());
                range.store(
                    0,
                    &BlockRange {
                        attributes: 0.into(),
                        blocks: blocks.into(),
                        start: start.into(),
                    },
                );
                (
                    nvme::Command::new(
                        nvm::DATASET_MANAGEMENT,
                        self.namespace,
                        [0, nvm::DEALLOCATE],
                    ),
                    Data::ToController(range),
                )
            }
            _ => (nvme::Command::new(nvm::FLUSH, self.namespace, []), Data::None),
        };
        self.io.submit(id, command, data);
    }

    async fn leave(&mut self) -> anyhow::Result<()> {
        self.release().await
    }

    fn poll(&mut self, done: &mut Vec<(u16, Status)>) -> anyhow::Result<bool> {
        self.keep_alive()?;
        self.io.poll(self.io.in_flight > 0, |completion| {
            let status = match completion.status().code() {
                nvme::Status::SUCCESS => Status::Ok,
                nvme::Status::CAPACITY_EXCEEDED => Status::NoSpace,
                reservation::CONFLICT | nvme::Status::WRITE_PROTECTED => Status::ReadOnly,
                // The last are the errors of a path.
                passing @ (nvme::Status::TRANSIENT_TRANSPORT_ERROR
                | nvme::Status::NOT_READY
                | nvme::Status::ABORTED
                | nvme::Status(0x300..0x400)) => bail!("a command failed: {passing}"),
                error => {
                    log::warn!("a command failed: {error}");
                    Status::Io
                }
            };
            done.push((completion.id.get(), status));
            Ok(())
        })
    }
}
