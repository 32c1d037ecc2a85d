//! Listening addresses, and the ranges that clients may come from.
//!
//! Host names are refused, not resolved: loading a config asks no name server, and whether an
//! endpoint is loopback must not depend on one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use crate::error::{Fault, quote};
use crate::graph::Address;
use crate::paths::Home;
use crate::table::Entry;

const FORMS: &str =
    "write \"127.0.0.1:10809\", \"[::1]:10809\" or a socket path such as \"./web.nbd\"";

pub(crate) fn address(entry: &Entry, home: &Home) -> Result<Address, Fault> {
    let Some(text) = entry.value.as_str().map(str::trim) else {
        return Err(entry.must_be("a socket path or \"HOST:PORT\"").help(FORMS));
    };
    tcp(entry, text, "a socket path or HOST:PORT", FORMS)?
        .map_or_else(|| home.socket(entry).map(Address::Unix), |it| Ok(Address::Tcp(it)))
}

pub(crate) fn tcp_address(entry: &Entry) -> Result<SocketAddr, Fault> {
    const FORMS: &str = "write \"127.0.0.1:4420\" or \"[::1]:4420\"";
    let found = entry.value.as_str().map(|text| tcp(entry, text.trim(), "HOST:PORT", FORMS));
    found.transpose()?.flatten().ok_or_else(|| entry.must_be("\"HOST:PORT\"").help(FORMS))
}

/// `None` for what looks like a path.
fn tcp(entry: &Entry, text: &str, wanted: &str, forms: &str) -> Result<Option<SocketAddr>, Fault> {
    let bad = |why: &str| Err(entry.fault(format!("{} {why}", quote(text))).help(forms));
    if text.contains("://") || text.starts_with("unix:") {
        return bad(&format!("is a URI, not {wanted}"));
    }
    if host(text).is_some() {
        return bad("has no port");
    }
    if text.trim_start_matches(':').parse::<u32>().is_ok() {
        return bad("has no host");
    }
    let Some((name, port)) = text.rsplit_once(':').filter(|_| !text.contains('/')) else {
        return Ok(None);
    };
    let Ok(port @ 1..) = port.parse::<u16>() else {
        return bad("needs a port from 1 to 65535");
    };
    match (text.parse::<SocketAddr>(), host(name)) {
        (Ok(address), _) => Ok(Some(address)),
        (_, Some(IpAddr::V6(_))) => bad("needs brackets around its IPv6 address"),
        (_, Some(ip)) => Ok(Some((ip, port).into())),
        (_, None) => bad("needs an IP address or `localhost`: other host names are not resolved"),
    }
}

fn host(text: &str) -> Option<IpAddr> {
    if text.eq_ignore_ascii_case("localhost") {
        return Some(Ipv4Addr::LOCALHOST.into());
    }
    text.trim_matches(['[', ']']).parse().ok()
}

pub(crate) fn ranges(entry: &Entry) -> Result<Vec<IpNet>, Fault> {
    const HELP: &str = "list addresses or ranges, as in [\"10.0.0.0/24\", \"fd00::7\"]";
    let range = |item: &Entry| {
        let text = item.string()?.trim();
        let net = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        net.map(|net| net.trunc()).map_err(|_| {
            item.fault(format!("{} is not an IP address or a CIDR range", quote(text))).help(HELP)
        })
    };
    match &*entry.list() {
        [] => Err(entry.fault("`allow` is empty, so no client could connect").help(HELP)),
        items => items.iter().map(range).collect(),
    }
}

pub(crate) fn loopback() -> Vec<IpNet> {
    let v4 = IpNet::new_assert(Ipv4Addr::LOCALHOST.into(), 8).trunc();
    vec![v4, IpAddr::from(Ipv6Addr::LOCALHOST).into()]
}

/// Whether listening on one keeps a second socket from listening on the other.
pub(crate) fn overlap(a: SocketAddr, b: SocketAddr) -> bool {
    // `[::]` takes IPv4 connections too.
    let covers =
        |a: IpAddr, b: IpAddr| a == b || a.is_unspecified() && (a.is_ipv6() || b.is_ipv4());
    let (x, y) = (a.ip().to_canonical(), b.ip().to_canonical());
    a.port() == b.port() && (covers(x, y) || covers(y, x))
}
