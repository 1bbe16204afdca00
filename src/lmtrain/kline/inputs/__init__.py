"""What a user knows and prices do not: `events` that are known ahead, and `covariates` that are known up to the origin.

`tables` reads both from the user's files, and `sessions` says when a candle closes, which decides where each belongs.
`extra` holds them together for a forecaster, and `files` finds them again for a stored one.
"""
