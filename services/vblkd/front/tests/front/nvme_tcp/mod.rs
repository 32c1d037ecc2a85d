mod admin;
mod connect;
mod framing;
mod io;
mod lifecycle;
mod peer;
mod takeover;
mod wire;
