"""The planner's constants, each with its reason. `benchmarks.simulator` judges a change."""

# Limits, which bound the planner's own work.
MOST_GUESSES = 64  # in one pass when planned, or for each sequence when fixed
MOST_CHILDREN = 8  # of one node, from one drafter
MOST_STORED_DRAFTERS = 32  # whose statistics are kept on disk, for one model

# Exploration: trying options that do not seem to pay, in case the estimates are wrong.
EXPLORATION_SHARE = 0.004  # of all time; well within the 1% that we allow ourselves to lose
# An option's first trial is charged at most this share of a step, so that it comes soon even if
# its loss is overestimated. The cap doubles with each further trial.
FIRST_TRIAL_PRICE = 0.125

# Pauses.
PLANNING_SHARE = 0.005  # of all time, which planning may take without gaining anything
LONGEST_PAUSE = 12  # steps, so that a passage that is being copied is soon noticed

# Costs.
OUTLIER = 1.5  # a timing counts as at most this factor away from its estimate
LEVEL_PACE = 0.15  # a change in the machine's load is followed within about ten passes
SMOOTHING_PERIOD = 8  # passes; one more timing of a well-known size hardly moves the curve
# Row counts that agree in this many leading bits share one timing, such as 17 to 20. At those
# sizes, one more row changes the time by less than its noise.
SIZE_BITS = 3
MARGIN = 0.04  # by which a pass with guesses must beat a plain one: timings are no more exact
LARGE_PASS = 32  # rows, from which a pass's time is taken to be proportional to them
SHORT_CONTEXT = 512  # tokens, within which attention adds little; each doubling has its own costs

# Running averages forget old observations. Each of these is a number of observations.
SHORT_MEMORY = 25  # for what changes as the text goes on, such as timings and tokens a second
LONG_MEMORY = 60  # for what is steady, such as how well a drafter's confidence predicts a hit
PRIOR_WEIGHT = 5  # what a starting value counts for, so that one lucky observation cannot decide

# Calibration.
# Confidences are grouped at these edges, and each group's record is kept apart. The low groups are
# narrow, because that is where a small error decides whether a guess gets a row.
CONFIDENCE_BANDS = (0.03, 0.08, 0.15, 0.25, 0.4, 0.55, 0.7, 0.82, 0.92)
LEAST_CHANCE, MOST_CHANCE = 0.005, 0.995  # so that evidence can still move a chance
# A drafter's odds of being right differ from one text to another by about a factor of 2. This is
# the variance of their logarithm.
CORRECTION_VARIANCE = 0.5
CORRECTION_MEMORY = 200  # tokens, after which a text has mostly become another kind of text

# Expected gain.
PRIOR_CONFIDENCES = (0.5, 0.92)  # expected of a drafter with no record, so that it gets called
SHORT_BACKLOG = 16  # tokens that a drafter reads within its call, and not in a pass of their own
SHORT_ANSWER = 24  # tokens that a new answer is expected to last at least
END_IN_SIGHT = 256  # with at most this many tokens left, an answer is taken to run to max_tokens
# A drafter of blocks that has no record is expected to gain this many times as much from a whole
# block as from its best guess alone.
PRIOR_BLOCK_GAIN = 3.0
