mod negotiation;
mod peer;
mod takeover;
mod transmission;
