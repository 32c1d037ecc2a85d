//! The life of a function's or a driver's process, from its start to what follows its death.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use serde_json::Value;
use vblk_config::Kind;
use vblk_function::control::{self, Gauge, Report};
use vblk_function::{Geometry, Health, Offer};
use vblk_os::{Link, shm};

use super::child::{self, Child, Death, printable};
use super::deaths::Deaths;
use super::key::Need;
use super::recorder::Waiter;
use super::watchdog::TO_NOTICE;
use super::{Answer, Event, Phase, Supervisor};
use vblk_protocol::Order;

/// A function cannot make the supervisor keep more figures than this, or longer names.
const MAX_GAUGES: usize = 16;
const MAX_GAUGE_NAME: usize = 64;

#[derive(Default)]
pub struct State {
    process: Option<(Child, u64)>,
    /// The router has this function's ring, or I/O that it caused: no successor may start.
    pub attached: bool,
    /// Never mapped here.
    keep: Option<OwnedFd>,
    pub deaths: Deaths,
    /// The leg to force at its next start, and who wants to know.
    pub force: Option<String>,
    pub forcer: Option<Answer>,
}

impl State {
    pub fn pid(&self) -> Option<u32> {
        self.process.as_ref().map(|(child, _)| child.pid())
    }

    /// The link to the process with this serial number, if that is the current one.
    pub fn link(&self, serial: u64) -> Option<&Arc<Link>> {
        self.process.as_ref().filter(|(_, current)| *current == serial).map(|(it, _)| &it.link)
    }

    pub fn keep(&mut self, len: usize) -> io::Result<OwnedFd> {
        match &mut self.keep {
            Some(keep) => keep,
            none => none.insert(shm::create("vblk-keep", len)?),
        }
        .try_clone()
    }

    pub fn fenced(&mut self) {
        self.attached = false;
    }
}

/// A function is no more trusted about its shape than about anything else.
fn check_offer(offer: &Offer, exports: usize) -> anyhow::Result<()> {
    let sound = |it: &Geometry| {
        it.block_size.is_power_of_two()
            && (512..=4096).contains(&it.block_size)
            && it.granularity.is_power_of_two()
            && it.size < 1 << 62
            && it.size.is_multiple_of(it.block_size.into())
    };
    ensure!(
        offer.exports.len() == exports
            && offer.exports.iter().flatten().all(sound)
            && (offer.boundary == 0
                || (offer.boundary.is_power_of_two() && offer.boundary >= 4096)),
        "what it offers makes no sense"
    );
    Ok(())
}

impl Supervisor {
    /// Starts one of vblk's own functions.
    pub(super) fn start_function(&mut self, node: usize) -> anyhow::Result<()> {
        let (start, key) = self.describe(node)?;
        let (_, link) = self.spawn(node, self.config.nodes[node].kind.name())?;
        self.equip(node, &link, &start, key)
    }

    /// Starts a node's process, which waits for its first message. Returns its serial number too.
    pub(super) fn spawn(&mut self, node: usize, role: &str) -> anyhow::Result<(u64, Arc<Link>)> {
        let process = Child::spawn(
            self.nodes[node].program.executable(),
            role,
            &self.config.nodes[node].name,
            self.title(node),
        )
        .context("it cannot be started")?;
        let (serial, link) = self.enrol(node, process);
        self.listen(node, serial, link.clone())?;
        Ok((serial, link))
    }

    /// Makes this the node's process, and gives it a serial number.
    pub(super) fn enrol(&mut self, node: usize, process: Child) -> (u64, Arc<Link>) {
        self.serials += 1;
        let (state, link) = (&mut self.nodes[node], process.link.clone());
        (state.phase, state.health) = (Phase::Starting, Default::default());
        state.function.process = Some((process, self.serials));
        (self.serials, link)
    }

    pub(super) fn listen(&self, node: usize, serial: u64, link: Arc<Link>) -> io::Result<()> {
        child::listen(link, self.events.clone(), move |message| Event::Function {
            node,
            serial,
            report: message.map(|(report, _)| report),
        })
    }

    pub(super) fn hear_function(&mut self, node: usize, serial: u64, report: Option<Report>) {
        if self.nodes[node].function.link(serial).is_none() {
            return;
        }
        let drives = matches!(self.config.nodes[node].kind, Kind::Nvme(_) | Kind::Remote(_));
        let is_remote = matches!(self.config.nodes[node].kind, Kind::Remote(_));
        let is_unreached = is_remote && self.nodes[node].exports.is_none();
        let result = match (report, &self.nodes[node].phase) {
            // What is above may have failed while a predecessor could not reach the server.
            (Some(Report::Ready(offer)), Phase::Starting)
                if is_unreached && self.nodes[node].function.deaths.last.is_some() =>
            {
                self.function_ready(node, offer).map(|()| self.remote_has_returned(node))
            }
            (Some(Report::Ready(offer)), Phase::Starting) => self.function_ready(node, offer),
            (Some(Report::Away(reason)), _) if is_unreached => {
                return self.remote_is_away(node, printable(&reason));
            }
            (Some(Report::Ready(offer)), Phase::Failed(_)) if is_unreached => {
                log::info!("{}: its server has answered", self.title(node));
                self.function_ready(node, offer).map(|()| self.remote_has_returned(node))
            }
            (Some(Report::Dial), _) => self.dial(node, serial),
            (Some(Report::Fenced), _) => return self.forget_old_sockets(node),

            (Some(Report::NeedsKey), Phase::Starting) => self.provide_key(node, Need::ToMake),
            (Some(Report::Locked), Phase::Starting) => self.provide_key(node, Need::ToOpen),
            (Some(Report::Mapped { ring, region, mapped }), _) if drives => {
                return self.lent(node, ring, region, mapped);
            }
            (Some(Report::Question(place)), Phase::Starting) if self.may_ask(node) => {
                return self.answer_question(node, &place);
            }
            (Some(Report::Preview(cost)), Phase::Starting) => {
                Err(anyhow::Error::msg(printable(&format!("{}{cost}", super::mirror::PREVIEW))))
            }
            (Some(Report::Cause(_)), _) => return,
            (Some(Report::Server(_)), _) if is_remote => return,
            (Some(Report::Refused(reason)), phase) if drives || *phase == Phase::Starting => {
                Err(anyhow::Error::msg(printable(&reason)))
            }
            (Some(Report::Stopped(result)), Phase::Stopping) => {
                self.end_function(node, false);
                // All that was promised is kept without it: the next start has more to do.
                result.unwrap_or_else(|error| {
                    log::warn!("{}: stopping: {}", self.title(node), printable(&error))
                });
                return self.stopped(node, Ok(()));
            }
            (Some(Report::Identity(identity)), _) => {
                return self.nodes[node].identity = Some(printable(&identity));
            }
            (Some(Report::Remember { ticket, notes }), _) => self.take_notes(
                node,
                Waiter::Function { node, serial, ticket, is_erasing: notes.is_null() },
                notes,
            ),
            (Some(Report::Gauges(gauges)), _) => {
                let known = &mut self.nodes[node].gauges;
                for Gauge { name, value } in gauges {
                    if name.len() <= MAX_GAUGE_NAME
                        && (known.len() < MAX_GAUGES || known.contains_key(&name))
                    {
                        known.insert(name, value);
                    }
                }
                return;
            }
            (Some(Report::WholeChildren(names)), _) => {
                return self.nodes[node].whole_children = names;
            }
            (Some(Report::Space(space)), _) => return self.nodes[node].space = Some(space),
            (Some(Report::Progress(progress)), _) => {
                let progress = progress.filter(|it| it.percent <= 100);
                return self.nodes[node].progress = progress;
            }
            (Some(Report::Health(health, detail)), _) => {
                if is_remote && health == Health::Ok {
                    self.remote_has_returned(node);
                }
                return self.set_health(node, (health, printable(&detail)));
            }
            (Some(Report::Reply { id, result }), _) => {
                for (_, (_, answer)) in self
                    .commands
                    .extract_if(id..=id, |_, (asked, _)| *asked == node)
                    .collect::<Vec<_>>()
                {
                    let _ =
                        answer.send(result.clone().map_err(|error| {
                            format!("{}: {}", self.title(node), printable(&error))
                        }));
                }
                return;
            }
            (Some(_), _) => return self.function_died(node, Some("it spoke out of turn")),
            (None, _) => return self.function_died(node, None),
        };
        if let Err(error) = result {
            self.give_up_process(node, format!("{error:#}"));
        }
    }

    /// Fails the node, unless there is an executable to go back to.
    pub(super) fn give_up_process(&mut self, node: usize, error: String) {
        // A driver that gives up later may have lost writes, which a second try would hide.
        if self.nodes[node].phase == Phase::Starting && self.fall_back(Some(node), &error) {
            self.end_function(node, false);
            self.nodes[node].phase = Phase::Waiting;
        } else {
            self.fail(node, error);
        }
    }

    pub(super) fn function_ready(&mut self, node: usize, offer: Offer) -> anyhow::Result<()> {
        check_offer(&offer, self.config.nodes[node].exports.len())?;
        self.check_device_is_the_same(node)?;
        let exports = offer.exports.into_iter().map(|export| export.map_err(|why| printable(&why)));
        self.opened(node, exports.collect(), offer.size)?;
        // A driver that is ready has stopped whatever its predecessors left running.
        self.nodes[node].driver.retired.clear();
        let barred = self.nodes[node].function.deaths.barred().collect();
        self.tell_router(node, &Order::Serve { node, boundary: offer.boundary, barred }, &[]);
        for made in offer.made {
            self.say(format!("{} made {}", self.title(node), printable(&made)));
        }
        let state = &mut self.nodes[node].function;
        (state.deaths.serving_since, state.force) = (Some(Instant::now()), None);
        if let Some(answer) = state.forcer.take() {
            let _ = answer.send(Ok(Value::Null));
        }
        Ok(())
    }

    pub(super) fn set_health(&mut self, node: usize, health: (Health, String)) {
        let title = self.title(node);
        if health.0 != self.nodes[node].health.0 && self.nodes[node].health_log.allows(&title) {
            match health.0 {
                Health::Ok => log::info!("{title}: healthy again"),
                _ => log::warn!("{title}: {}: {}", health.0, health.1),
            }
        }
        self.nodes[node].health = health;
    }

    /// Kills a node's process, if it has one, and has the router fence it. Says how it died.
    /// `misbehaved` makes that a crash.
    pub(super) fn end_function(&mut self, node: usize, misbehaved: bool) -> Option<Death> {
        let title = self.title(node);
        let state = &mut self.nodes[node];
        state.progress = None;
        if let Phase::Failed(reason) = &state.phase
            && let Some(answer) = state.function.forcer.take()
        {
            let _ = answer.send(Err(format!("{title}: {reason}")));
        }
        let mut death = match state.function.process.take() {
            Some((process, _)) => process.reap(),
            None => self
                .disconnect(node)
                .then(|| Death { how: "its server has gone".into(), crashed: false })?,
        };
        death.crashed |= misbehaved;
        self.nodes[node].driver.retire();
        self.tell_router(node, &Order::Detach { node, crashed: death.crashed }, &[]);
        for (_, (_, answer)) in self.commands.extract_if(.., |_, (asked, _)| *asked == node) {
            let _ = answer.send(Err(format!(
                "{title} died before it answered; look whether the command took effect"
            )));
        }
        Some(death)
    }

    pub(super) fn function_died(&mut self, node: usize, misdeed: Option<&str>) {
        self.replace_function(node, misdeed, Duration::ZERO);
    }

    pub(super) fn function_hung(&mut self, node: usize) {
        // Ten tries would hold up the start of the stack, or a reload's clients, for most of a minute.
        if self.nodes[node].phase == Phase::Starting && self.is_on_trial(node) {
            return self.give_up_process(node, "it hung while it opened".into());
        }
        self.replace_function(node, Some("it hung"), TO_NOTICE);
    }

    pub(super) fn note_poison(&mut self, node: usize, export: u16, what: &str) {
        let name = self.config.edge_name(vblk_config::Edge { node, export: export.into() });
        log::error!(
            "{}: a request to {name} keeps crashing it, and has been failed: {what}",
            self.title(node)
        );
        self.nodes[node].function.deaths.note_poison(export, Instant::now());
    }

    fn replace_function(&mut self, node: usize, misdeed: Option<&str>, unnoticed: Duration) {
        let Some(Death { how, crashed }) = self.end_function(node, misdeed.is_some()) else {
            return;
        };
        let how = misdeed.map_or(how, |misdeed| format!("killed because {misdeed}"));
        if matches!(self.nodes[node].phase, Phase::Stopping | Phase::Stopped) {
            return self.stopped(node, Ok(()));
        }
        if crashed {
            self.fall_back(Some(node), &how);
        }
        self.start_again(node, &how, unnoticed);
    }

    /// Follows the end of a process that had been of no use for `unnoticed`.
    pub(super) fn start_again(&mut self, node: usize, how: &str, unnoticed: Duration) {
        match self.nodes[node].function.deaths.note(Instant::now(), unnoticed) {
            None => self.fail(node, format!("it keeps dying ({how})")),
            due => {
                log::warn!("{} died ({how}); starting it again", self.title(node));
                (self.nodes[node].phase, self.nodes[node].not_before) = (Phase::Waiting, due);
            }
        }
    }

    pub(super) fn order(&mut self, node: usize, order: &impl serde::Serialize) {
        if let Some((process, _)) = &mut self.nodes[node].function.process
            && process.link.send(order, &[]).is_err()
        {
            process.kill();
        }
    }

    pub(super) fn stop_function(&mut self, node: usize) -> Phase {
        if self.nodes[node].served.connection.is_some() {
            self.end_function(node, false);
            return Phase::Stopped;
        }
        self.order(node, &control::Order::Stop);
        Phase::Stopping
    }
}
