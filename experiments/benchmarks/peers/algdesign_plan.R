# Prints AlgDesign's best plan for a full quadratic on the 3^k grid, one run a line,
# after a comment with the seconds that the search took.
# Arguments: factors, runs, criterion (D or I), seconds, seed.
arguments <- commandArgs(trailingOnly = TRUE)
factors <- as.integer(arguments[1])
runs <- as.integer(arguments[2])
criterion <- arguments[3]
set.seed(as.integer(arguments[5]))

grid <- AlgDesign::gen.factorial(3, factors)
best <- NULL
loss <- function(plan) if (criterion == "D") -plan$D else plan$I
began <- Sys.time()
deadline <- proc.time()[["user.self"]] + as.numeric(arguments[4])
while (is.null(best) || proc.time()[["user.self"]] < deadline) {
  plan <- try(silent = TRUE, AlgDesign::optFederov(
    ~ quad(.), grid, nTrials = runs, criterion = criterion, nRepeats = if (factors < 8) 50 else 5
  ))
  if (inherits(plan, "try-error")) {
    if (!grepl("ingular", plan)) stop(plan)
  } else if (is.null(best) || loss(plan) < loss(best)) {
    best <- plan
  }
}
cat("#", difftime(Sys.time(), began, units = "secs"), "\n")
write.table(best$design, row.names = FALSE, col.names = FALSE)
