"""How an engine and the `kvoffload serve` of an encrypted store prove to each other that they hold its key.

RAM holds plain KV, and whoever can write the store's folder can reach the socket or put another in its place. A proof
covers both sides' nonces, and the uid of its sender, so that no other user can pass one on as their own.
"""

import hmac
import os
import socket

from kvoffload.format.keyring import Keyring
from kvoffload.service.addresses import peer_uid

NONCE_BYTES = 16


def make_proof(keyring: Keyring, side: str, nonces: bytes) -> bytes:
    return _proof(keyring, side, nonces, os.geteuid())


def is_proven(keyring: Keyring, side: str, nonces: bytes, proof: bytes, link: socket.socket) -> bool:
    """Check the proof that the other `side` has sent over this link."""
    return hmac.compare_digest(proof, _proof(keyring, side, nonces, peer_uid(link)))


def _proof(keyring: Keyring, side: str, nonces: bytes, uid: int) -> bytes:
    return keyring.sign(f"{side} {uid} ".encode() + nonces)
