"""Many machines: `strop.fleet.flower` for data that stays on its devices, and `strop.fleet.ray` for one large job."""
