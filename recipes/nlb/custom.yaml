# For a lab's own trials: the defaults, which suit about a hundred trials aligned to an event.
# For trials that are not aligned, set clock and template_members to 0.
clock: 12
template_members: 5
