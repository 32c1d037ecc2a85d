mod negotiation;
mod peer;
mod transmission;
