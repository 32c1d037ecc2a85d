use std::cell::Cell;
use std::rc::Rc;

use super::*;

type Flag = Rc<Cell<bool>>;

impl Presence for Flag {
    fn is_gone(&self) -> bool {
        self.get()
    }
}

const NOW: Duration = Duration::ZERO;
const LATER: Duration = Duration::from_secs(30);

fn writer(client: Client) -> Writer {
    Writer { client, protocol: "NBD".into(), reconnects: false }
}

fn process(id: u32) -> Writer {
    writer(Client::Process(id))
}

fn exclusive() -> Rule<Flag> {
    let mut rule = Rule::new();
    rule.set_shared(false);
    rule
}

/// The verdict on a new connection, which stays.
fn ask(rule: &mut Rule<Flag>, writer: Writer, now: Duration) -> Verdict {
    let id = rule.join(writer, None, now);
    rule.claim(id, now)
}

#[test]
fn over_tcp_a_client_is_its_address_and_whatever_else_is_known() {
    let tcp = |last: u8, process, host: Option<u8>| Client::Tcp {
        address: [127, 0, 0, last].into(),
        process,
        host: host.map(|id| ("nqn".into(), [id; 16])),
    };
    assert!(tcp(1, Some(7), None).is(&tcp(1, None, None)));
    assert!(!tcp(1, Some(7), None).is(&tcp(1, Some(8), None)));
    assert!(!tcp(1, Some(7), None).is(&tcp(2, Some(7), None)));
    assert!(!tcp(1, None, Some(1)).is(&tcp(1, None, Some(2))));
    assert!(!tcp(1, Some(7), None).is(&Client::Process(7)));
}

#[test]
fn a_reservation_ends_with_its_time_its_process_or_its_clients_next_hang_up() {
    let reserved = |at, ended: &Flag| {
        let mut rule = exclusive();
        rule.reserve(process(1), Expiry { at, process: Some(ended.clone()) });
        assert_eq!(
            ask(&mut rule, process(2), NOW),
            Verdict::Refused(Refusal::Reserved(process(1)))
        );
        rule
    };
    let ended = Flag::default();
    assert_eq!(ask(&mut reserved(Some(LATER), &ended), process(2), LATER), Verdict::Granted);

    let mut rule = reserved(Some(LATER), &ended);
    let returned = rule.join(process(1), None, NOW);
    assert_eq!(ask(&mut rule, process(2), LATER), Verdict::Refused(Refusal::Held(process(1))));
    rule.remove(returned);
    assert_eq!(ask(&mut rule, process(2), NOW), Verdict::Granted);

    let mut rule = reserved(None, &ended);
    assert_ne!(ask(&mut rule, process(2), Duration::MAX), Verdict::Granted);
    ended.set(true);
    assert_eq!(ask(&mut rule, process(2), NOW), Verdict::Granted);
}

#[test]
fn an_evicted_client_gets_no_claim_until_its_bar_expires() {
    let mut rule = exclusive();
    let old = rule.join(process(1), None, NOW);
    rule.claim(old, NOW);
    rule.evict(Client::Process(1), Expiry { at: Some(LATER), process: None });
    assert!(!rule.may_write(old) && rule.holder().is_none());
    assert_eq!(ask(&mut rule, process(2), NOW), Verdict::Wait);
    rule.remove(old);
    assert_eq!(ask(&mut rule, process(1), NOW), Verdict::Refused(Refusal::Evicted));
    assert_eq!(ask(&mut rule, process(1), LATER), Verdict::Granted);
}

/// A connection as its front end knows it.
struct Modelled {
    id: usize,
    client: u32,
    is_closed: Flag,
    writes_in_flight: usize,
    has_written: bool,
}

#[test]
fn in_any_history_writes_in_flight_are_one_clients_and_only_an_open_writer_refuses_others() {
    let mut verdicts = [0; 3];
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut rule, mut all) = (exclusive(), Vec::<Modelled>::new());
        for _ in 0..300 {
            if all.len() < 5 {
                let (client, is_closed) = (rng.u32(..3), Flag::default());
                let id = rule.join(process(client), Some(is_closed.clone()), NOW);
                all.push(Modelled {
                    id,
                    client,
                    is_closed,
                    writes_in_flight: 0,
                    has_written: false,
                });
            }
            let at = rng.usize(..all.len());
            let Modelled { id, client, has_written, .. } = all[at];
            match rng.u8(..20) {
                0 => rule.evict(Client::Process(client), Expiry { at: Some(NOW), process: None }),
                1..4 => all[at].is_closed.set(true),
                4..12 if all[at].writes_in_flight > 0 => all[at].writes_in_flight -= 1,
                4..12 if all[at].is_closed.get() || rule.is_evicted(id) => {
                    rule.remove(all.swap_remove(at).id);
                }
                12.. if !rule.is_evicted(id) => {
                    let verdict = rule.claim(id, NOW);
                    let is_open = |it: &Modelled| !it.is_closed.get() && !rule.is_evicted(it.id);
                    let is_held =
                        all.iter().any(|it| it.has_written && it.client != client && is_open(it));
                    assert_eq!(matches!(verdict, Verdict::Refused(_)), is_held, "seed {seed}");
                    verdicts[usize::from(is_held) + usize::from(verdict != Verdict::Granted)] += 1;
                    if verdict == Verdict::Granted {
                        for other in all.iter().filter(|it| it.writes_in_flight > 0) {
                            assert_eq!(other.client, client, "seed {seed}");
                            assert!(has_written || is_open(other), "seed {seed}");
                        }
                        all[at].writes_in_flight += 1;
                        all[at].has_written = true;
                    }
                }
                _ => {}
            }
        }
    }
    assert!(verdicts.iter().all(|count| *count > 1000), "{verdicts:?}");
}
