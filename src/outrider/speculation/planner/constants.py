"""The planner's constants, each with its reason. `benchmarks.simulator` judges a change."""

# Limits, which bound the planner's own work.
MOST_GUESSES = 64  # in one pass when planned, or for each sequence when fixed
MOST_CHILDREN = 8  # of one node, from one drafter
MOST_EXTRA_ROWS = 256  # of one drafter, for one sequence
MOST_STORED_DRAFTERS = 32  # whose statistics are kept on disk, for one model

# Exploration.
EXPLORATION_SHARE = 0.004  # of all time; well within the 1% that we allow ourselves to lose
FIRST_TRIAL_PRICE = 0.125  # steps: a cap on a trial's charge, which doubles with each trial

# Pauses.
PLANNING_SHARE = 0.005  # of all time, which planning may take without gaining anything
LONGEST_PAUSE = 12  # steps, so that a passage that is being copied is soon noticed

# Costs.
OUTLIER = 1.5  # a timing counts as at most this factor away from its estimate
LEVEL_PACE = 0.15  # a change in the machine's load is followed within about ten passes
SMOOTHING_PERIOD = 8  # passes; one more timing of a well-known size hardly moves the curve
SIZE_BITS = 3  # so sizes above 8 are timed in groups, as one row more is less than the noise
MARGIN = 0.04  # by which a pass with guesses must beat a plain one: timings are no more exact
LARGE_PASS = 32  # rows, from which a pass's time is taken to be proportional to them
SHORT_CONTEXT = 512  # tokens, within which attention adds little; each doubling has its own costs

# Averages: over how many observations, and how many of them a prior is worth.
SHORT_MEMORY = 25  # for what changes with the passage: the rate, timings and extra rows' earnings
LONG_MEMORY = 60  # for what belongs to a drafter: its calibration and its confidences
PRIOR_WEIGHT = 5  # keeps one lucky or unlucky observation from deciding

# Calibration.
CONFIDENCE_BANDS = (0.03, 0.08, 0.15, 0.25, 0.4, 0.55, 0.7, 0.82, 0.92)  # finer where rows are won
LEAST_CHANCE, MOST_CHANCE = 0.005, 0.995  # so that evidence can still move a chance
CORRECTION_VARIANCE = 0.5  # of a sequence's log-odds around its drafter's: about a factor of 2
CORRECTION_MEMORY = 200  # tokens, after which a text has mostly become another kind of text

# Expected gain.
PRIOR_CONFIDENCES = (0.5, 0.92)  # hoped for from an unknown drafter, so that it gets called
PRIOR_EXTRA_ROW_GAIN = 0.15  # tokens a pass, hoped for in the same way
SHORT_BACKLOG = 16  # tokens that a drafter reads within its call, and not in a pass of their own
SHORT_ANSWER = 24  # tokens that a new answer is expected to last at least
END_IN_SIGHT = 256  # with at most this many tokens left, an answer is taken to run to max_tokens
PRIOR_BLOCK_GAIN = 3.0  # tokens that a new drafter's block gains, for each that its best guess does
