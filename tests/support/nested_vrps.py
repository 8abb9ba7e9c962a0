"""Random VRPs that nest, touch and repeat far more than real ones do."""

from rpki_supervisor.model.records import Vrp
from rpki_supervisor.model.text.prefixes import BITS, format_prefix

ASNS = (0, 1, 2, 64496, 2**32 - 1)


class NestedVrps:
    def __init__(self, rng):
        self.rng = rng
        self.shortest = rng.choice((0, 0, 8, 30))
        self.seeds = {
            family: (0, 2**bits - 1, rng.getrandbits(bits), rng.getrandbits(bits))
            for family, bits in BITS.items()
        }
        self.families = rng.choice(((4,), (6,), (4, 6), (4, 6)))

    def prefix(self, families=(4, 6), shortest=0):
        """Family, address with host bits, and length."""
        rng = self.rng
        family = rng.choice(families)
        bits = BITS[family]
        length = rng.choice((0, 1, 32, 47, 48, 49, 63, 64, 65, 127, 128, *rng.sample(range(bits + 1), 8)))
        length = min(max(length, shortest), bits)
        address = rng.choice(self.seeds[family])
        for _ in range(rng.randrange(3)):
            address ^= 1 << min(bits - length + rng.choice((0, 1, rng.randrange(bits))), bits - 1)
        return family, address, length

    def vrp(self):
        rng = self.rng
        family, address, length = self.prefix(self.families, self.shortest)
        spare = BITS[family] - length
        max_length = length + rng.choice((0, spare, rng.randint(0, spare)))
        return Vrp(format_prefix(family, address >> spare << spare, length), max_length, rng.choice(ASNS))

    def vrps(self, count):
        return {self.vrp() for _ in range(count)}
